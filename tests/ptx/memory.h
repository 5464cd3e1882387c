// The four address spaces. Every access is checked for its alignment, its bounds and races.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <unordered_map>

#include "races.h"

namespace ptx {

constexpr u8 kPoison = 0xff;  // fills what is unwritten: a NaN in every float type

constexpr int kWholeWarp = -1;  // in a thread's place, for what the lanes do together

struct Allocation {
  u64 begin, end;
};

class Memory {
 public:
  Memory(const Program& program, std::span<const u8> parameters, u32 shared_bytes, u32 threads,
         std::span<const Allocation> allocations)
      : parameters_(parameters.begin(), parameters.end()),
        shared_(shared_bytes),
        local_(program.local_bytes * threads),
        local_bytes_(program.local_bytes),
        allocations_(allocations),
        blocks_are_rivals_(!program.has_fences),
        shared_history_(shared_bytes / History::kBytes + 1),
        lane_history_(shared_history_.size()) {}

  void start_block() {
    std::fill(shared_.begin(), shared_.end(), kPoison);
    std::fill(local_.begin(), local_.end(), kPoison);
    clock_.block = clock_.turn + 1;
  }
  void start_phase() { clock_.phase = clock_.turn + 1; }
  void start_turn() { ++clock_.turn, note_meeting(); }
  void note_meeting() { ++clock_.meetings; }

  [[gnu::always_inline]] const u8* read(Space space, u64 address, int size,
                                        int thread = kWholeWarp) {
    const Place place = locate(space, address, size, thread);
    if (place.history) place.history->read(address, size);
    if (place.lanes) place.lanes->read(address, size, thread % kLanes);
    return place.bytes;
  }

  void write(Space space, u64 address, const void* data, int size, int thread = kWholeWarp) {
    const Place place = locate(space, address, size, thread);
    const bool changes = std::memcmp(place.bytes, data, size);
    if (place.history) place.history->write(address, size, changes);
    if (place.lanes) place.lanes->write(address, size, thread % kLanes, changes);
    std::memcpy(place.bytes, data, size);
  }

  u8* update_atomically(Space space, u64 address, int size) {
    const Place place = locate(space, address, size, 0);
    if (!place.history) fail("an atomic access to a thread's own memory");
    place.history->update_atomically(address, size);
    return place.bytes;
  }

  // A copy of `data` to shared memory is under way, so no read may rely on what is there.
  void spoil(u32 address, const void* data, int size) {
    u8 poison[History::kBytes];
    std::memset(poison, kPoison, sizeof poison);
    if (std::memcmp(in_shared(address, size, kWholeWarp).bytes, data, size)) {
      write(Space::kShared, address, poison, size);
    }
  }

  static void check_alignment(u64 address, int size) {
    if (address & (size - 1)) fail("misaligned: %d bytes at %#lx", size, address);
  }

 private:
  static constexpr int kPageBytes = 1024;
  using Page = std::array<History, kPageBytes / History::kBytes>;

  struct Place {
    u8* bytes;
    History* history = nullptr;    // where other warps can write
    LaneHistory* lanes = nullptr;  // in shared memory
  };

  [[gnu::always_inline]] Place locate(Space space, u64 address, int size, int thread) {
    check_alignment(address, size);
    return space == Space::kShared ? in_shared(address, size, thread)
                                   : in(space, address, size, thread);
  }

  [[gnu::always_inline]] Place in_shared(u32 address, int size, int thread) {
    check_bounds("shared", address, size, shared_.size());
    History& history = shared_history_[address / History::kBytes];
    history.advance(clock_, clock_.block);
    LaneHistory& lanes = lane_history_[address / History::kBytes];
    lanes.advance(clock_);
    return {&shared_[address], &history, thread == kWholeWarp ? nullptr : &lanes};
  }

  Place in(Space space, u64 address, int size, int thread) {
    if (space == Space::kGeneric) {
      space = static_cast<Space>(address >> kSpaceShift);
      if (space < Space::kGeneric) address %= u64{1} << kSpaceShift;
    }
    switch (space) {
      case Space::kShared:
        return in_shared(address, size, thread);
      case Space::kLocal:
        check_bounds("local", address, size, local_bytes_);
        return {&local_[thread * local_bytes_ + static_cast<u32>(address)]};
      case Space::kParameter:
        check_bounds("parameter", address, size, parameters_.size());
        return {&parameters_[static_cast<u32>(address)]};
      default:
        return in_global(address, size);
    }
  }

  Place in_global(u64 address, int size) {
    const auto holds_it = [&](Allocation each) {
      return each.begin <= address && address < each.end && each.end - address >= u64(size);
    };
    if (!holds_it(last_allocation_)) {
      const auto found = std::find_if(allocations_.begin(), allocations_.end(), holds_it);
      if (found == allocations_.end()) {
        fail("out of bounds: %d bytes at %#lx lie in no tensor", size, address);
      }
      last_allocation_ = *found;
    }
    if (address / kPageBytes != last_page_number_) {
      last_page_number_ = address / kPageBytes;
      last_page_ = &global_history_[last_page_number_];
    }
    History& history = (*last_page_)[address % kPageBytes / History::kBytes];
    history.advance(clock_, blocks_are_rivals_ ? 1 : clock_.block);
    return {reinterpret_cast<u8*>(address), &history};
  }

  static void check_bounds(const char* space, u32 address, int size, u64 limit) {
    if (u64{address} + size > limit) {
      fail("out of bounds: %d bytes at %d, of %lu in %s memory", size, address, limit, space);
    }
  }

  std::vector<u8> parameters_, shared_, local_;
  u32 local_bytes_;
  std::span<const Allocation> allocations_;
  Allocation last_allocation_{};

  Clock clock_;
  bool blocks_are_rivals_;
  std::vector<History> shared_history_;
  std::vector<LaneHistory> lane_history_;
  std::unordered_map<u64, Page> global_history_;
  u64 last_page_number_ = 0;
  Page* last_page_ = nullptr;
};

}  // namespace ptx
