/* Must compile without a warning, as C and as C++. A struct that has outgrown its initializer fails here. */
#include <hotgemm/hotgemm.h>

const hotgemm_problem kProblem = HOTGEMM_PROBLEM_INIT;
const hotgemm_options kOptions = HOTGEMM_OPTIONS_INIT;
const hotgemm_plain_weight kPlainWeight = HOTGEMM_PLAIN_WEIGHT_INIT;
