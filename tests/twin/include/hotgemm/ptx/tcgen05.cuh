// The twin of the real header by this name, which documents each function.
#pragma once

#include <hotgemm/ptx.cuh>

namespace hotgemm::ptx {

void tmem_allocate(SharedAddress result, int columns);
void tmem_relinquish();
void tmem_free(uint32_t address, int columns);
void tcgen05_mma(uint32_t d, uint64_t a, uint64_t b, uint32_t instruction, bool accumulate);
void tcgen05_commit(SharedAddress barrier);
void tcgen05_fence_before_sync();
void tcgen05_fence_after_sync();
void tmem_load(float (&d)[2][4], uint32_t address);
void tmem_load_wait();

}  // namespace hotgemm::ptx
