// Finds two accesses to one byte, by different threads, with nothing to order them.
//
// A warp runs alone from one barrier to the next, which is its turn. So an access need only be
// compared with what earlier turns left, and a race shows whichever warp would win it on a card.
#pragma once

#include <array>
#include <bit>

#include "program.h"

namespace ptx {

// Turns are numbered through a launch.
struct Clock {
  u32 turn = 0;
  u32 phase = 0;     // the first turn since the last barrier
  u32 block = 0;     // the first turn of this block
  u32 meetings = 0;  // of a warp's lanes: turns, and the instructions that they run together
};

// The warps' accesses to 16 aligned bytes. No access is larger, and each is aligned to its size.
class History {
 public:
  static constexpr int kBytes = 16;

  // Turns before `horizon` are forgotten.
  void advance(const Clock& clock, u32 horizon) {
    if (turn_ == clock.turn) return;
    if (turn_ < horizon) {
      rivals_ = this_block_ = other_blocks_ = 0;
    } else if (turn_ < clock.block) {
      rivals_ = other_blocks_ |= this_block_ | own_;
      this_block_ = 0;
    } else {
      rivals_ = turn_ < clock.phase ? other_blocks_ : rivals_ | own_;
      this_block_ |= own_;
    }
    own_ = 0;
    turn_ = clock.turn;
  }

  // Triton lets several warps store one value in one place, and each read it back.
  void read(u64 address, int size) {
    const Marks bytes = bytes_of(address, size);
    if (rivals_) check(bytes * (kWritten | kUpdated) & ~own_, "reads");
    own_ |= bytes * kRead;
  }

  void write(u64 address, int size, bool changes) {
    const Marks bytes = bytes_of(address, size);
    if (changes) check(bytes * (kRead | kWritten | kUpdated), "overwrites");
    own_ |= bytes * kWritten;
  }

  void update_atomically(u64 address, int size) {
    const Marks bytes = bytes_of(address, size);
    check(bytes * (kRead | kWritten), "updates");
    own_ |= bytes * kUpdated;
  }

 private:
  using Marks = u64;  // a bit for each byte, in a field for each kind of access
  static constexpr Marks kRead = 1, kWritten = kRead << kBytes, kUpdated = kWritten << kBytes;

  static Marks bytes_of(u64 address, int size) { return ((1u << size) - 1) << address % kBytes; }

  void check(Marks conflicting, const char* access) const {
    if (const Marks found = rivals_ & conflicting) {
      fail("race: it %s what another %s %s", access, found & other_blocks_ ? "block" : "warp",
           found >= kUpdated   ? "updated"
           : found >= kWritten ? "wrote"
                               : "read");
    }
  }

  u32 turn_ = 0;
  Marks own_ = 0;     // of that turn
  Marks rivals_ = 0;  // of the turns that no barrier parts from it
  Marks this_block_ = 0, other_blocks_ = 0;
};

// The same for the lanes of one warp, since they last met. From Volta on, they may drift apart.
//
// Each lane has a badge with three of eight bits set. A byte keeps the union of its readers'
// badges, and of its writers', and a union lies within a lane's badge only if it is of that lane
// alone.
class LaneHistory {
 public:
  void advance(const Clock& clock) {
    if (meeting_ != clock.meetings) meeting_ = clock.meetings, readers_ = writers_ = 0;
  }

  void read(u64 address, int size, int lane) {
    const Badges bytes = bytes_of(address, size), own = bytes & kBadges[lane];
    if ((writers_ & bytes & ~own) && (own & ~writers_)) {
      fail("race: lane %d reads what another lane wrote", lane);
    }
    readers_ |= own;
  }

  // Of lanes that store to one place, any may win. Triton has several store one sum, which each may
  // have rounded in its own way.
  void write(u64 address, int size, int lane, bool changes) {
    const Badges bytes = bytes_of(address, size), own = bytes & kBadges[lane];
    if (changes && (readers_ & bytes & ~own)) {
      fail("race: lane %d overwrites what another lane read", lane);
    }
    writers_ |= own;
  }

 private:
  using Badges = unsigned __int128;

  static constexpr auto kBadges = [] {
    std::array<Badges, kLanes> all{};
    for (u32 badge = 0, lane = 0; lane < kLanes; ++badge) {
      if (std::popcount(badge) == 3) all[lane++] = ~Badges{0} / 255 * badge;
    }
    return all;
  }();

  static Badges bytes_of(u64 address, int size) {
    return ~Badges{0} >> 8 * (History::kBytes - size) << 8 * (address % History::kBytes);
  }

  Badges readers_ = 0, writers_ = 0;
  u32 meeting_ = 0;
};

}  // namespace ptx
