constexpr Layer<39, 48> kFirst{};
constexpr Layer<48, 16> kMiddle{};
constexpr Layer<16, 1> kLast{};
