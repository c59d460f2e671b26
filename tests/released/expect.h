/* An assertion for C and C++ that NDEBUG leaves in. */
#pragma once

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <stdio.h>
#include <stdlib.h>

static inline void expect_at(int holds, const char* condition, const char* file, int line) {
  if (holds) return;
  fprintf(stderr, "%s:%d: expected %s\n", file, line, condition);
  exit(EXIT_FAILURE);
}
/* NOLINTEND(modernize-*) */

#define EXPECT(...) expect_at((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)
