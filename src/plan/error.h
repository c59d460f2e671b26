// The exception that the C API turns into a status and a message.
#pragma once

#include <hotgemm/hotgemm.h>

#include <sstream>
#include <stdexcept>
#include <string>

namespace hotgemm {

struct Error : std::runtime_error {
  Error(hotgemm_status code, const std::string& message) : std::runtime_error(message), status(code) {}
  hotgemm_status status;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) throw Error(HOTGEMM_INVALID_ARGUMENT, concat(message...));
}

}  // namespace hotgemm
