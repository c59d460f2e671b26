// The border between exceptions and the C API's statuses.
#pragma once

#include <exception>
#include <string>

#include "plan/error.h"

namespace hotgemm {

inline thread_local std::string last_error;

template <class Body>
hotgemm_status status_of(Body body) noexcept {
  try {
    body();
    return HOTGEMM_OK;
  } catch (const Error& error) {
    last_error = error.what();
    return error.status;
  } catch (const std::exception& error) {
    last_error = error.what();
    return HOTGEMM_RUNTIME_ERROR;
  }
}

}  // namespace hotgemm
