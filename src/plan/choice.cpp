#include "plan/choice.h"

#include <algorithm>
#include <charconv>
#include <sstream>

#include "plan/error.h"

namespace hotgemm {
namespace {

struct Field {
  std::string_view name;
  int Choice::* member;
};

constexpr std::array<Field, 16> kFields{{{"rows", &Choice::rows},
                                         {"split", &Choice::split},
                                         {"k_partitions", &Choice::k_partitions},
                                         {"share_x", &Choice::share_x},
                                         {"share_weight", &Choice::share_weight},
                                         {"stages", &Choice::stages},
                                         {"epilogue_warpgroups", &Choice::epilogue_warpgroups},
                                         {"band", &Choice::band},
                                         {"reduction_buffer", &Choice::reduction_buffer},
                                         {"fused_prologue", &Choice::fused_prologue},
                                         {"read_once", &Choice::read_once},
                                         {"in_order", &Choice::in_order},
                                         {"gather", &Choice::gather},
                                         {"blocks_per_sm", &Choice::blocks_per_sm},
                                         {"late_trigger", &Choice::late_trigger},
                                         {"x_by_tma", &Choice::x_by_tma}}};

void set_field(Choice& choice, std::string_view word) {
  const size_t equals = word.find('=');
  const auto* field =
      std::find_if(kFields.begin(), kFields.end(), [&](const Field& f) { return f.name == word.substr(0, equals); });
  require(field != kFields.end() && equals != std::string_view::npos, "plan has an unknown field \"", word, '"');
  const char* end = word.data() + word.size();
  uint16_t value = 0;
  const auto [stop, error] = std::from_chars(word.data() + equals + 1, end, value);
  require(error == std::errc{} && stop == end && value <= 1024, "plan needs a number up to 1024 in \"", word, '"');
  choice.*field->member = value;
}

}  // namespace

std::string to_text(const Choice& choice) {
  std::string text = name_of(choice.info());
  for (const auto& [name, member] : kFields) {
    if (choice.*member != Choice{}.*member) text += ' ' + std::string(name) + '=' + std::to_string(choice.*member);
  }
  return text;
}

Choice choice_from_text(std::string_view text) {
  std::istringstream words{std::string(text)};
  std::string word;
  words >> word;
  const auto* kernel =
      std::find_if(kCatalog.begin(), kCatalog.end(), [&](const KernelInfo& info) { return name_of(info) == word; });
  require(kernel != kCatalog.end(), "plan must start with a kernel's name, but is \"", text, '"');
  Choice choice{static_cast<int>(kernel - kCatalog.begin()), kernel->rows};
  while (words >> word) set_field(choice, word);
  return choice;
}

}  // namespace hotgemm
