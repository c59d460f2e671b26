// The kernels of an exported solution. They take the place of launch/instances/, which compiles the whole catalog.
#pragma once

#include <string>

#include "formats/dense.h"
#include "launch/driver.h"

namespace hotgemm {

// The exporter writes a static one of these for each kernel. The one that copies operands goes by "relayout".
struct Shipped {
  Shipped(const char* name, const driver::Kernel& kernel) noexcept;
};

bool is_shipped(const std::string& name);

// Those of the code that the current device runs. After a build for plain sm_90, wgmma only traps.
unsigned compiled_capabilities();

}  // namespace hotgemm
