// The sizes that kernels and planner must agree on.
#pragma once

#include "formats/format.h"

namespace hotgemm {

constexpr int kGroupRows = 64;  // weight rows in one wgmma

constexpr int kHopperSharedBytes = 227 * 1024;

// Shared memory starts with a header: the ring's barriers, the inbox's, and two small arrays.
constexpr int kHeaderBytes = 1024;
constexpr int kMaxStages = 32;
constexpr int kReductionBarrierOffset = 512;
constexpr int kStatisticsOffset = 640, kStatisticsBytes = 128;  // see token_runs.cuh
constexpr int kTokenScalesOffset = 768, kMaxHeaderTokens = 64;

constexpr int kPatchBytes = kGroupRows * 8 * 4;  // see patch.cuh

// For each consumer warpgroup of the wide kernel: 16 KB, or down to half of that where it buys the ring a stage.
// fp8's block scales would otherwise cost its largest tile one.
HOTGEMM_CONSTEXPR int staging_bytes(Format format, int rows, int tokens) {
  if (!is_16_bit(format)) return (format == Format::kFp8Block ? 7 : 8) * kPatchBytes;
  constexpr int kLeast = 4 * kPatchBytes;
  const int spare = (kHopperSharedBytes - kHeaderBytes - 2 * kLeast) % ((rows + tokens) * 128);
  return lesser(kLeast + spare / 2 / kPatchBytes * kPatchBytes, 2 * kLeast);
}

constexpr int kPersistentGroups = 2;
constexpr int kRepeatRows = kPersistentGroups * kGroupRows;  // a prefill tile is one or two stacks of these
constexpr int kPersistentThreads = (kPersistentGroups + 1) * kWarpgroupThreads;
constexpr int kOutPieceBytes = 16 * 128;  // of results, as one TMA store takes them

// The patches that a wide tile's general epilogue has the registers to finish at once.
HOTGEMM_CONSTEXPR int wide_batch(int rows, int tokens) { return rows * tokens > 256 * kRepeatRows ? 1 : 4; }

// For each warp of an upright tile.
HOTGEMM_CONSTEXPR int upright_pieces(int rows, int tokens) { return ceil_div(rows, 64) * (tokens / kRepeatRows); }
HOTGEMM_CONSTEXPR bool upright_can_gate(int rows) { return rows >= 128 && rows % 16 == 0; }

constexpr int kDirectMaxWarps = 16;
constexpr int kPrepareMaxThreads = 512;
constexpr int kRelayoutThreads = 256;
constexpr int kRelayoutTile = 64;

// Whether a direct kernel gets by with 64 registers, so that an SM holds two full blocks.
HOTGEMM_CONSTEXPR bool direct_is_light(int rows, int depth) { return rows * depth == 16; }

// The kinds of epilogue. The first three have 16-bit results within TMA's reach, and no more than their names say.
enum class Output : uint8_t { kPlain, kGated, kAdded, kGeneral };

// Whether a wide kernel has the registers to keep a 16-bit tile beside its sums.
HOTGEMM_CONSTEXPR bool can_hold_a_tile(Format format, int rows, int tokens) {
  return rows * tokens <= (is_promoted(format) || is_dequantized(format) ? 128 : 256) * kRepeatRows;
}

// Whether it has a short way out for an epilogue: see outbox.cuh.
HOTGEMM_CONSTEXPR bool tma_epilogue_takes(Output output, Format format, int rows, int tokens) {
  if (output == Output::kGated) return rows == 2 * kRepeatRows && tokens <= 160;
  if (output == Output::kAdded) return rows * tokens <= (is_promoted(format) ? 128 : 256) * kRepeatRows;
  return output == Output::kPlain;
}

// A wgmma takes 32 clocks however few its tokens, which is too slow for a stream of 4-bit or 2-bit weights. Such tiles
// have their own way to multiply (narrow_steps.cuh) and to load x (loader.cuh).
HOTGEMM_CONSTEXPR bool is_narrow(Format format, int tokens) { return is_dequantized(format) && tokens <= 24; }

// See own_x.cuh.
HOTGEMM_CONSTEXPR bool can_fuse_prologue(Format format, int tokens) { return is_narrow(format, tokens) && tokens == 8; }

// Few enough that blocks of two products fit on an SM together.
HOTGEMM_CONSTEXPR int narrow_registers(int tokens) { return tokens <= 16 ? 48 + 2 * tokens : 128; }

// The step of a ring. A narrow tile's is twice the format's, so that it takes whole 128-byte lines of the weight.
HOTGEMM_CONSTEXPR Geometry ring_geometry(Format format, int tokens) {
  const Geometry step = geometry(format);
  return is_narrow(format, tokens) ? Geometry{2 * step.step_k, 1, 128, 4, step.activations} : step;
}

// A narrow tile's x lies token after token, with a slab's swizzle in each 128 bytes.
constexpr int kNarrowTokenBytes = 512;
HOTGEMM_CONSTEXPR int narrow_x_offset(int token, int byte) {
  return token * kNarrowTokenBytes + (byte ^ token % 8 * 16);
}

HOTGEMM_CONSTEXPR int producer_warps(Format format) { return has_inner_scales(format) ? 3 : 2; }

// The most consumer warpgroups that a swapped kernel has registers for. A scheduler has 512 for a lane of its warps.
HOTGEMM_CONSTEXPR int swapped_max_groups(Format format, int tokens) {
  if (is_narrow(format, tokens)) return lesser(512 / narrow_registers(tokens) - 1, 4);
  const int factors = format == Format::kFp8Block && tokens > 64 ? 16 : 0;
  const int registers = (is_promoted(format) ? tokens : tokens / 2) + (is_dequantized(format) ? 64 : 32) + factors;
  return lesser(greater(512 / round_up(registers, 8) - 1, 2), 4);
}

// How the portable kernel's warps divide a tile and the steps of a stage, within the 99 KB of the smallest GPUs.
struct PortableShape {
  int row_warps, token_warps, k_partitions, stages, step_bytes;

  [[nodiscard]] HOTGEMM_CONSTEXPR int threads() const { return row_warps * token_warps * k_partitions * kWarpThreads; }
  [[nodiscard]] HOTGEMM_CONSTEXPR int shared_bytes() const { return stages * k_partitions * step_bytes; }
};

HOTGEMM_CONSTEXPR PortableShape portable_shape(Format format, int rows, int tokens) {
  const int step_bytes = rows * geometry(format).weight_bytes() + tokens * geometry(format).x_bytes();
  constexpr int kBudget = 96 * 1024;
  if (rows < kGroupRows) return {1, 1, 4, kBudget / 4 / step_bytes, step_bytes};
  return {2, is_16_bit(format) ? 2 : 4, 1, kBudget / step_bytes, step_bytes};
}

}  // namespace hotgemm
