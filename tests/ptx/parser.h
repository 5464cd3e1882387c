// Reads the one kernel of a PTX module, as NVRTC and Triton write it.
#pragma once

#include <cctype>
#include <cstdlib>
#include <unordered_map>

#include "decoder.h"
#include "slots.h"

namespace ptx {

// Words and single marks, without comments and debugging lines.
class Tokens {
 public:
  explicit Tokens(const std::string& text) : at_(text.c_str()) { next(); }

  int line() const { return line_; }
  const std::string& peek() const { return token_; }

  [[gnu::noinline]] std::string next() {
    std::string taken = std::move(token_);
    do {
      scan();
    } while (skips_line());
    return taken;
  }

  [[gnu::noinline]] bool accept(std::string_view token) {
    return token_ == token && (next(), true);
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail("cannot parse `%s` in line %d", token_.c_str(), line_ + 1);
  }

  void skip_past(std::string_view token) {
    while (!token_.empty() && token_ != token) next();
    expect(token);
  }

  // Floats are written by their bits, after 0f or 0d.
  u64 number() {
    const bool is_negative = accept("-");
    if (!std::isdigit(token_[0])) expect("a number");
    const std::string digits = next();
    const bool is_float = digits.size() > 2 && digits[0] == '0' && std::strchr("fFdD", digits[1]);
    const u64 value = std::strtoull(digits.c_str() + 2 * is_float, nullptr, is_float ? 16 : 0);
    return is_negative ? -value : value;
  }

 private:
  void scan() {
    for (; std::isspace(*at_); ++at_) line_ += *at_ == '\n';
    const char* start = at_;
    while (*at_ &&
           (std::isalnum(*at_) || std::strchr("_$%.", *at_) || !std::strncmp(at_, "::", 2))) {
      at_ += *at_ == ':' ? 2 : 1;
    }
    if (at_ == start && *at_) ++at_;
    token_.assign(start, at_);
  }

  bool skips_line() {
    if (index_of(token_, {"/", ".loc", ".file", ".pragma"}) < 0) return false;
    at_ += std::strcspn(at_, "\n");
    return true;
  }

  const char* at_;
  int line_ = 0;
  std::string token_;
};

class Parser {
 public:
  Parser(const std::string& text, Program& program) : tokens_(text), program_(program) {}

  void parse() {
    for (const char* name : kSpecialRegisters) declare(name, false);
    const u32 fixed = registers_;
    declare("_", true);  // a result that nobody wants
    symbols_["WARP_SZ"] = kLanes;
    header();
    for (scopes_.emplace_back(); scopes_.size() > 1;) statement();
    add(Instruction{&operation_for("ret")});
    if (!unknown_.empty()) fail("unknown instructions:%s", unknown_.c_str());

    for (const auto& [pc, label] : branches_) {
      if (!labels_.contains(label)) fail("unknown label %s", label.c_str());
      program_.code[pc].target = labels_[label];
    }
    program_.local_bytes += -program_.local_bytes % History::kBytes;
    assign_slots(program_, fixed, registers_);
  }

 private:
  void header() {
    while (!tokens_.accept(".entry")) {
      if (tokens_.peek().empty()) fail("no kernel in this PTX");
      tokens_.accept(".shared") ? variable(program_.static_shared_bytes) : void(tokens_.next());
    }
    tokens_.skip_past("(");
    for (; tokens_.accept(".param"); tokens_.accept(",")) variable(program_.parameter_bytes);
    while (!tokens_.accept("{")) {
      const std::string directive = tokens_.next();
      if (directive.empty()) tokens_.expect("{");
      if (directive == ".reqntid") program_.required_threads = tokens_.number();
      if (directive == ".maxntid") program_.most_threads = tokens_.number();
    }
  }

  // Places it at the end of a space that has `used` bytes. Dynamic shared memory has no length.
  void variable(u32& used) {
    u32 alignment = 1, size = 1;
    bool is_pointer = false;  // whose alignment is that of its target
    while (tokens_.peek().starts_with('.')) {
      const std::string attribute = tokens_.next();
      is_pointer |= attribute == ".ptr";
      if (const auto type = type_named(attribute.substr(1))) size = type->bits / 8;
      if (attribute == ".align") alignment = tokens_.number();
    }
    alignment = is_pointer ? size : std::max(alignment, size);
    if (has_dynamic_memory_ && &used == &program_.static_shared_bytes) {
      fail("unknown form of shared memory: static after dynamic");
    }
    used += -used % alignment;
    symbols_[tokens_.next()] = used;
    if (tokens_.accept("[")) {
      has_dynamic_memory_ |= tokens_.peek() == "]";
      size *= tokens_.peek() == "]" ? 0 : tokens_.number();
      tokens_.expect("]");
    }
    used += size;
  }

  void statement() {
    if (tokens_.accept(";")) return;
    if (tokens_.accept("{")) return void(scopes_.emplace_back());
    if (tokens_.accept("}")) return scopes_.pop_back();
    if (tokens_.accept(".reg")) return registers(tokens_.next());
    if (tokens_.peek().starts_with(".reg.")) return registers(tokens_.next().substr(4));
    if (tokens_.accept(".local")) return variable(program_.local_bytes);
    if (tokens_.accept(".shared")) return variable(program_.static_shared_bytes);
    if (tokens_.peek().empty() || tokens_.peek()[0] == '.') tokens_.expect("an instruction");

    Instruction instruction{.line = tokens_.line()};
    if (tokens_.accept("@")) instruction.guard = operand();
    const std::string word = tokens_.next();
    if (tokens_.accept(":")) return void(labels_[word] = program_.code.size());
    instruction.operation = &operation_for(word);
    if (!instruction.operation->run) return tokens_.skip_past(";");
    if (instruction.operation->flow == Flow::kBranch)
      branches_[program_.code.size()] = tokens_.next();
    operands(instruction);
    add(std::move(instruction));
  }

  // `%r<3>` stands for %r0, %r1 and %r2.
  void registers(const std::string& type) {
    do {
      const std::string name = tokens_.next();
      const bool is_wide = type.ends_with("64");
      if (!tokens_.accept("<")) {
        declare(name, is_wide);
        continue;
      }
      for (int i = tokens_.number(); i--;) declare(name + std::to_string(i), is_wide);
      tokens_.expect(">");
    } while (tokens_.accept(","));
  }

  void operands(Instruction& instruction) {
    std::vector<Operand>& all = instruction.operands;
    for (; !tokens_.accept(";"); tokens_.accept(",")) {
      if (tokens_.accept("[")) {
        all.push_back(operand());
        if (tokens_.accept("+")) all.back().offset = tokens_.number();
        tokens_.expect("]");
        continue;
      }
      const bool is_first = all.empty(), is_vector = tokens_.accept("{");
      do {
        all.push_back(operand());
      } while (tokens_.accept(is_vector ? "," : "|"));
      if (is_vector) tokens_.expect("}");
      if (is_first) instruction.results = all.size();
    }
    if (const auto implied = instruction.operation->implied) all.push_back(constant(*implied));
  }

  Operand operand() {
    const bool is_negated = tokens_.accept("!");
    if (tokens_.peek() == "-" || std::isdigit(tokens_.peek()[0])) return constant(tokens_.number());
    const std::string name = tokens_.next();
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto found = scope->find(name); found != scope->end()) {
        return {found->second.slot, 0, found->second.is_wide, is_negated};
      }
    }
    if (!symbols_.contains(name))
      fail("unknown name `%s` in line %d", name.c_str(), tokens_.line() + 1);
    return constant(symbols_[name]);
  }

  Operand constant(u64 value) {
    const auto [place, is_new] = program_.constants.try_emplace(value, registers_);
    registers_ += is_new;
    return {.slot = place->second, .is_wide = true};
  }

  void declare(const std::string& name, bool is_wide) {
    scopes_.back()[name] = {.slot = registers_++, .is_wide = is_wide};
  }

  const Operation& operation_for(const std::string& opcode) {
    const auto [place, is_new] = program_.operations.try_emplace(opcode);
    if (is_new) {
      place->second = decode(opcode);
      if (!place->second.run) unknown_ += " " + opcode;
      program_.has_fences |= is_fence(opcode);
    }
    return place->second;
  }

  void add(Instruction instruction) { program_.code.push_back(std::move(instruction)); }

  Tokens tokens_;
  Program& program_;
  u32 registers_ = 0;  // until slots are assigned, an operand holds its register's number
  std::vector<std::unordered_map<std::string, Operand>> scopes_{1};
  std::unordered_map<std::string, u32> symbols_, labels_;
  std::map<u32, std::string> branches_;
  std::string unknown_;
  bool has_dynamic_memory_ = false;
};

}  // namespace ptx
