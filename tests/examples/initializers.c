/* Must compile without a warning, as C and as C++. A struct that has outgrown its initializer fails here. */
#include <hotgemm/hotgemm.h>

const hotgemm_problem kProblem = HOTGEMM_PROBLEM_INIT;
const hotgemm_options kOptions = HOTGEMM_OPTIONS_INIT;
const hotgemm_plain_weight kPlainWeight = HOTGEMM_PLAIN_WEIGHT_INIT;
const hotgemm_experts_problem kExperts = HOTGEMM_EXPERTS_PROBLEM_INIT;
const hotgemm_grouped_problem kGrouped = HOTGEMM_GROUPED_PROBLEM_INIT;
const hotgemm_route_problem kRoute = HOTGEMM_ROUTE_PROBLEM_INIT;
