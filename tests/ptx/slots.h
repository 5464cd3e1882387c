// Gives the parser's numbered registers their slots.
//
// PTX names a new register for nearly every value, and a slot for each would outgrow the host's
// caches. So one whose whole life lies between two branches hands its slot on.
#pragma once

#include "program.h"

namespace ptx {

template <typename F>
void for_each_operand(Instruction& instruction, F action) {
  if (instruction.guard) action(*instruction.guard, false);
  // Sources come first, since one may be the result too.
  for (int i = instruction.operands.size() - 1; i >= 0; --i) {
    action(instruction.operands[i], i < instruction.results);
  }
}

// The first `fixed` registers keep their numbers as slots.
inline void assign_slots(Program& program, u32 fixed, u32 registers) {
  struct Life {
    int stretch = -1;  // of code without branches or labels, in which it starts
    const Operand* last_use = nullptr;
    bool is_brief = false;
    std::optional<u32> slot;
  };
  std::vector<Life> lives(registers);
  std::vector<u8> starts_stretch(program.code.size() + 1);
  for (size_t pc = 0; pc < program.code.size(); ++pc) {
    if (program.code[pc].operation->flow != Flow::kBranch) continue;
    starts_stretch[pc + 1] = starts_stretch[program.code[pc].target] = true;
  }

  int stretch = 0;
  for (size_t pc = 0; pc < program.code.size(); ++pc) {
    Instruction& instruction = program.code[pc];
    stretch += starts_stretch[pc];
    // Lanes may skip a guarded instruction, and `wgmma` reads its results.
    const bool defines = !instruction.guard && instruction.operation->flow == Flow::kAlone;
    for_each_operand(instruction, [&](const Operand& operand, bool is_result) {
      Life& life = lives[operand.slot];
      if (life.stretch < 0) life.stretch = stretch, life.is_brief = defines && is_result;
      life.is_brief &= life.stretch == stretch;
      life.last_use = &operand;
    });
  }

  program.slots = fixed;
  std::vector<u32> spare[2];  // narrow and wide
  for (Instruction& instruction : program.code) {
    std::vector<Operand> ended;
    for_each_operand(instruction, [&](Operand& operand, bool) {
      if (operand.slot < fixed) return;
      Life& life = lives[operand.slot];
      std::vector<u32>& free = spare[operand.is_wide];
      if (!life.slot && life.is_brief && !free.empty()) {
        life.slot = free.back();
        free.pop_back();
      } else if (!life.slot) {
        life.slot = program.slots;
        program.slots += 1 + operand.is_wide;
      }
      operand.slot = *life.slot;
      if (life.is_brief && life.last_use == &operand) ended.push_back(operand);
    });
    for (const Operand& operand : ended) spare[operand.is_wide].push_back(operand.slot);
  }
  for (auto& [value, slot] : program.constants) slot = *lives[slot].slot;
}

}  // namespace ptx
