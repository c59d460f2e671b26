constexpr Layer<40, 48> kFirst{};
constexpr Layer<48, 16> kMiddle{};
constexpr Layer<16, 1> kLast{};
