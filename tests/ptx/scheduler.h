// Runs a grid: block after block, and in a block each warp in turn up to the next barrier.
#pragma once

#include "collectives.h"

namespace ptx {

// Takes a warp through its code. Where its lanes part, those that are furthest behind go first, so
// they meet again where their ways do.
class Walker {
 public:
  Walker(const Program& program, Warp warp) : warp(std::move(warp)), code_(program.code.data()) {}

  Warp warp;
  const Instruction* current = nullptr;

  // The barrier at which it has stopped, or null at the kernel's end.
  const Instruction* run() {
    while (!paths_.empty()) {
      const Path path = take_next_path();
      int meeting = INT32_MAX;
      for (const Path& other : paths_) {
        if (other.pc > path.pc) meeting = std::min(meeting, other.pc);
      }
      if (follow(path, meeting)) return current;
    }
    return nullptr;
  }

 private:
  struct Path {
    int pc;
    u32 lanes;
    bool waits = false;  // for other lanes to reach its instruction
  };

  Path take_next_path() {
    Path next{INT32_MAX, 0};
    for (const Path& path : paths_) {
      if (!path.waits) next.pc = std::min(next.pc, path.pc);
    }
    std::erase_if(paths_, [&](const Path& path) {
      if (path.pc == next.pc) next.lanes |= path.lanes;
      return path.pc == next.pc;
    });
    if (!next.lanes) {
      current = &code_[paths_[0].pc];
      fail("divergence: lanes %#x wait here, and others elsewhere", paths_[0].lanes);
    }
    return next;
  }

  void add_path(Path path) {
    if (path.lanes) paths_.push_back(path);
  }

  // Whether it has reached a barrier.
  bool follow(Path path, int meeting) {
    for (int pc = path.pc; pc < meeting; ++pc) {
      const Instruction& instruction = *(current = &code_[pc]);
      const Flow flow = instruction.operation->flow;
      warp.active = path.lanes;
      if (instruction.guard && !(warp.active &= warp.lanes_where(*instruction.guard))) continue;

      if (flow == Flow::kBranch || flow == Flow::kExit) {
        add_path({pc + 1, path.lanes & ~warp.active});
        flow == Flow::kBranch ? add_path({instruction.target, warp.active}) : retire(warp.active);
        return false;
      }
      if (flow != Flow::kAlone) {
        const u32 needed = flow == Flow::kMembers ? members(instruction) & living_ : kAllLanes;
        if (needed & living_ & ~path.lanes) return add_path({pc, path.lanes, true}), false;
        if (needed & ~warp.active)
          fail("divergence: lanes %#x take no part", needed & ~warp.active);
        if (flow == Flow::kBarrier) return add_path({pc + 1, path.lanes}), true;
        warp.memory->note_meeting();
      }
      instruction.operation->run(warp, instruction);
    }
    return add_path({meeting, path.lanes}), false;
  }

  void retire(u32 lanes) {
    living_ &= ~lanes;
    for (Path& path : paths_) path.waits = false;
  }

  u32 members(const Instruction& instruction) const {
    const Register& masks = warp.bits(instruction.operands.back());
    u32 named = 0, in_own_mask = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      named |= masks[lane] & -(warp.active >> lane & 1);
      in_own_mask |= masks[lane] & 1u << lane;
    }
    if (warp.active & ~in_own_mask) fail("divergence: a lane is not in its own mask");
    return named;
  }

  const Instruction* code_;
  std::vector<Path> paths_{{0, kAllLanes}};
  u32 living_ = kAllLanes;
};

struct Shape {
  u32 grid[3], threads, shared_bytes;
};

class Launch {
 public:
  Launch(const Program& program, const Shape& shape, std::span<const u8> parameters,
         std::span<const Allocation> allocations)
      : program_(program),
        shape_(shape),
        memory_(program, parameters, program.static_shared_bytes + shape.shared_bytes,
                shape.threads, allocations) {
    if (parameters.size() != program.parameter_bytes) {
      fail("it takes %u bytes of parameters, not %zu", program.parameter_bytes, parameters.size());
    }
    const u32 threads = shape.threads, required = program.required_threads;
    if (!threads || threads % kLanes || threads > program.most_threads ||
        (required && threads != required)) {
      fail("it cannot run in blocks of %u threads", threads);
    }
  }

  void run() {
    registers_.assign(shape_.threads / kLanes * program_.slots, filled(kPoison * 0x01010101u));
    for (u32 thread = 0; thread < shape_.threads; thread += kLanes) {
      for (const auto& [value, slot] : program_.constants) {
        registers_of(thread)[slot] = filled(value);
        registers_of(thread)[slot + 1] = filled(value >> 32);
      }
    }
    for (u32 z = 0; z < shape_.grid[2]; ++z) {
      for (u32 y = 0; y < shape_.grid[1]; ++y) {
        for (u32 x = 0; x < shape_.grid[0]; ++x) run_block(x, y, z);
      }
    }
  }

 private:
  static Register filled(u32 value) {
    return Register::from([&](int) { return value; });
  }

  Register* registers_of(u32 thread) { return &registers_[thread / kLanes * program_.slots]; }

  void run_block(u32 x, u32 y, u32 z) {
    walkers_.clear();
    for (u32 thread = 0; thread < shape_.threads; thread += kLanes) {
      const auto [columns, rows, layers] = shape_.grid;
      const u32 special[] = {0, thread, 0, 0, shape_.threads, 1, 1, x, y, z, columns, rows, layers};
      static_assert(std::size(special) == std::size(kSpecialRegisters));
      for (size_t i = 0; i < std::size(special); ++i) {
        registers_of(thread)[i] =
            Register::from([&](int lane) { return special[i] + lane * (i < 2); });
      }
      walkers_.emplace_back(program_,
                            Warp{registers_of(thread), &memory_, static_cast<int>(thread)});
    }
    memory_.start_block();
    try {
      while (const Instruction* barrier = run_phase()) tally(*barrier);
    } catch (const Fault& fault) {
      const int line = running_->current->line;
      fail("%s\nin warp %d of block (%u, %u, %u), line %d: %s", fault.message.c_str(),
           running_->warp.first_thread / kLanes, x, y, z, line + 1, program_.lines[line].c_str());
    }
  }

  // The barrier at which all have stopped, or null at the kernel's end.
  const Instruction* run_phase() {
    memory_.start_phase();
    const Instruction* barrier = nullptr;
    for (Walker& walker : walkers_) {
      memory_.start_turn();
      running_ = &walker;
      const Instruction* stop = walker.run();
      if (&walker == &walkers_[0]) barrier = stop;
      if (stop != barrier) {
        fail("divergence: warp 0 has stopped in line %d", walkers_[0].current->line + 1);
      }
    }
    return barrier;
  }

  // The operands are a result, the barrier's number and a predicate, or the number alone.
  void tally(const Instruction& barrier) {
    const int how = barrier.operation->mode;
    expect_operands(barrier, how == kNoTally ? 1 : 3);
    if (how == kNoTally) return;
    u32 count = 0;
    for (Walker& each : walkers_)
      count += std::popcount(each.warp.lanes_where(barrier.operands[2]));
    const u32 result = how == kCount       ? count
                       : how == kAnyThread ? count > 0
                                           : count == shape_.threads;
    for (Walker& each : walkers_) each.warp.assign(barrier.operands[0].slot, filled(result));
  }

  const Program& program_;
  Shape shape_;
  Memory memory_;
  std::vector<Walker> walkers_;
  const Walker* running_ = nullptr;
  static inline std::vector<Register> registers_;  // kept between launches, which take turns
};

}  // namespace ptx
