// An opcode's parts. Whoever decodes it takes the modifiers that it heeds, and one that nobody took
// makes the opcode unknown, so that none is ignored by mistake.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "program.h"

namespace ptx {

using Names = std::initializer_list<std::string_view>;

// -1 if it is not there.
[[gnu::noinline]] inline int index_of(std::string_view name, Names names) {
  const auto found = std::find(names.begin(), names.end(), name);
  return found == names.end() ? -1 : found - names.begin();
}

inline std::optional<Type> type_named(std::string_view name) {
  using enum Kind;
  constexpr Type kTypes[] = {kPredicate,  {kFloat, 32},  {kFloat, 64},  {kHalf, 16},
                             {kHalf, 32}, {kBFloat, 16}, {kBFloat, 32}, {kTensorFloat, 32}};
  const int index =
      index_of(name, {"pred", "f32", "f64", "f16", "f16x2", "bf16", "bf16x2", "tf32"});
  if (index >= 0) return kTypes[index];
  const int size = index_of(name.substr(1), {"8", "16", "32", "64"});
  if (size < 0 || index_of(name.substr(0, 1), {"b", "u", "s"}) < 0) return {};
  return Type{name[0] == 's' ? kSigned : kUnsigned, static_cast<u8>(8 << size)};
}

class Opcode {
 public:
  std::string_view name;
  std::vector<Type> types;

  explicit Opcode(std::string_view text) : name(text.substr(0, text.find('.'))) {
    for (size_t dot = name.size(), end; dot < text.size(); dot = end) {
      end = std::min(text.find('.', dot + 1), text.size());
      const std::string_view part = text.substr(dot + 1, end - dot - 1);
      if (const auto type = type_named(part)) {
        types.push_back(*type);
      } else if (!is_hint(part)) {
        modifiers_.push_back(part);
      }
    }
  }

  [[gnu::noinline]] bool is(std::string_view other) const { return name == other; }
  [[gnu::noinline]] bool take(std::string_view modifier) {
    return std::erase(modifiers_, modifier);
  }

  // The place in `choices` of the one that it has, or -1.
  [[gnu::noinline]] int take_one(Names choices) {
    for (const std::string_view& choice : choices) {
      if (take(choice)) return &choice - choices.begin();
    }
    return -1;
  }

  Space take_space() {
    if (take("shared::cta")) return Space::kShared;
    const int index = take_one({"global", "shared", "local", "param"});
    return index < 0 ? Space::kGeneric : static_cast<Space>(index);
  }

  // Such as `m16n8k16`, by its start. The operands tell the rest.
  bool take_shape(std::string_view start) {
    return std::erase_if(modifiers_,
                         [&](std::string_view each) { return each.starts_with(start); });
  }

  bool is_used_up() const { return modifiers_.empty(); }

 private:
  // Says what the operands say too, or matters only to caches and to the order of concurrent warps.
  static bool is_hint(std::string_view part) {
    return part.starts_with("L1::") || (part.starts_with("L2::") && part != "L2::cache_hint") ||
           index_of(part, {"v2",      "v4",      "x1",       "x2",      "x4",      "uni",    "sync",
                           "aligned", "nc",      "ca",       "cg",      "cs",      "lu",     "cv",
                           "wb",      "wt",      "cta",      "gpu",     "sys",     "gl",     "sc",
                           "weak",    "relaxed", "volatile", "acquire", "release", "acq_rel"}) >= 0;
  }

  std::vector<std::string_view> modifiers_;
};

}  // namespace ptx
