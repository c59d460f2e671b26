/* What the C programs share: matrices on the twin's host pointers, and structs that cannot be overrun. */
#pragma once

#include <hotgemm/hotgemm.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "expect.h"

#define EXPECT_OK(call) expect_at((call) == HOTGEMM_OK, #call, __FILE__, __LINE__)

/* A copy of a struct that ends where an unreadable page begins, so that any access beyond its size is a crash. */
#define GUARDED(value) guarded(&(value), sizeof(value))

/* From hotgemm_twin.h, which is C++. */
void hotgemm_twin_declare(const void* data, size_t bytes, int access);
enum { kTwinConstant = 1, kTwinOutput = 2 };

/* The twin lets a kernel read a constant weight early only in memory that was declared so. */
static inline void declare_all_memory(void) {
  hotgemm_twin_declare(NULL, SIZE_MAX, kTwinConstant);
  hotgemm_twin_declare(NULL, SIZE_MAX, kTwinOutput);
}

static inline int has(const char* text, const char* part) { return strstr(text, part) != NULL; }

static inline void* guarded_memory(size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE), usable = (bytes + page - 1) / page * page;
  char* start = mmap(NULL, usable + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT(start != MAP_FAILED && mprotect(start + usable, page, PROT_NONE) == 0);
  return start + usable - bytes;
}

static inline void* guarded(const void* value, size_t bytes) { return memcpy(guarded_memory(bytes), value, bytes); }

static inline void* device_memory(size_t bytes) { return guarded_memory((bytes + 255) / 256 * 256); }

static inline int64_t offset(hotgemm_matrix matrix, int b, int i, int j) {
  return b * matrix.batch_stride + i * matrix.row_stride + j * matrix.column_stride;
}

static inline float get(hotgemm_matrix matrix, int b, int i, int j) {
  const int64_t at = offset(matrix, b, i, j);
  if (matrix.dtype == HOTGEMM_F32) return ((float*)matrix.data)[at];
  if (matrix.dtype == HOTGEMM_F16) return (float)((_Float16*)matrix.data)[at];
  const uint32_t bits = (uint32_t)((uint16_t*)matrix.data)[at] << 16;
  float value = 0;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

static inline void set(hotgemm_matrix matrix, int64_t at, float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof(bits));
  if (matrix.dtype == HOTGEMM_F32) ((float*)matrix.data)[at] = value;
  if (matrix.dtype == HOTGEMM_F16) ((_Float16*)matrix.data)[at] = (_Float16)value;
  if (matrix.dtype == HOTGEMM_BF16) ((uint16_t*)matrix.data)[at] = bits >> 16;
}

/* Row-major matrices of -1, 0 and 1, which every dtype and every format holds. */
static inline hotgemm_matrix random_batch(hotgemm_dtype dtype, int batch, int rows, int columns) {
  static uint32_t state = 1;
  const int count = batch * rows * columns;
  const hotgemm_matrix matrix = {device_memory(count * sizeof(float)), dtype, rows * columns, columns, 1};
  for (int at = 0; at < count; ++at) {
    state = state * 1664525 + 1013904223;
    set(matrix, at, (float)((state >> 16) % 3) - 1);
  }
  return matrix;
}
