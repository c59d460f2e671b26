// The driver seam, and the settings that tests choose. A launch runs to its end before it returns.
#include "launch/driver.h"

#include <hotgemm_twin.h>

#include <algorithm>
#include <mutex>
#include <numeric>

#include "memory.h"

namespace hotgemm::twin {
namespace {

Device make_device(int capability, int sms, int shared_bytes, const int* clusters) {
  Device device{"CPU twin", capability, sms, shared_bytes, 3.35e6};
  device.usable = capabilities_of(capability);  // proven or not
  for (int size = 1; size <= (device.has(kClusters) ? kMaxCluster : 1); ++size) {
    device.clusters[size] = clusters ? clusters[size] : sms / size;
  }
  return device;
}

struct Settings {
  std::mutex turn;
  Device device = make_device(90, 132, 227 << 10, nullptr);
  std::mt19937_64 random;  // NOLINT(bugprone-random-generator-seed): runs must repeat
  Stream stream;
};

Settings& settings() {
  static Settings instance;
  return instance;
}

void check_limits(const Device& device, const driver::Kernel& kernel, const driver::Grid& grid) {
  if (grid.blocks < 1) fail("cannot launch ", grid.blocks, " blocks");
  if (grid.threads < 1 || grid.threads > 1024) fail("cannot launch blocks of ", grid.threads, " threads");
  if (grid.shared_bytes < 0 || grid.shared_bytes > device.shared_bytes) {
    fail("cannot launch with ", grid.shared_bytes, " bytes of shared memory: the device has ", device.shared_bytes);
  }
  if (grid.cluster < 1 || grid.cluster > kMaxCluster || device.clusters[grid.cluster] == 0) {
    fail("cannot launch clusters of ", grid.cluster, " on this device");
  }
  if (grid.blocks % grid.cluster != 0) fail("cannot launch ", grid.blocks, " blocks in clusters of ", grid.cluster);
  if (grid.overlap && !device.has(kDependentLaunch)) fail("cannot launch with overlap on sm_", device.capability);
  if (kernel.params_bytes > 4096) fail("cannot launch with ", kernel.params_bytes, " bytes of parameters");
}

}  // namespace
}  // namespace hotgemm::twin

using hotgemm::twin::settings;

namespace hotgemm::driver {

const Device& current_device() { return settings().device; }

void launch(const Kernel& kernel, const void* params, const Grid& grid, void* /*stream*/) {
  const std::scoped_lock lock(settings().turn);
  const twin::Launch launch{settings().device, kernel, params, grid, settings().random, settings().stream};
  twin::check_limits(launch.device, kernel, grid);
  launch.stream.begin_kernel(grid.overlap);

  // One cluster at a time, in any order: no block may count on another cluster's being resident.
  std::vector<int> order(grid.blocks / grid.cluster);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, launch.random);
  for (const int cluster : order) twin::Cluster(launch, cluster * grid.cluster).run();
}

}  // namespace hotgemm::driver

void hotgemm_twin_set_device(int capability, int sms, int shared_bytes, const int* clusters) {
  const std::scoped_lock lock(settings().turn);
  settings().device = hotgemm::twin::make_device(capability, sms, shared_bytes, clusters);
}

void hotgemm_twin_set_seed(uint64_t seed) {
  const std::scoped_lock lock(settings().turn);
  settings().random.seed(seed);
}

void hotgemm_twin_declare(const void* data, size_t bytes, hotgemm_twin_access access) {
  const std::scoped_lock lock(settings().turn);
  const auto begin = reinterpret_cast<uintptr_t>(data);
  hotgemm::twin::declared_ranges.push_back({begin, begin + bytes, access});
}

void hotgemm_twin_forget_ranges() {
  const std::scoped_lock lock(settings().turn);
  hotgemm::twin::declared_ranges.clear();
  settings().stream = {};
}

int hotgemm_twin_triggered_early() {
  const std::scoped_lock lock(settings().turn);
  return settings().stream.triggered_early() ? 1 : 0;
}
