// Runs a grid, one block at a time, with a fiber for each thread.
//
// A thread runs until it has to wait, and a warp goes all the way to the next barrier before
// another warp starts. That is the greatest skew a card may have, so a missing barrier gives a
// wrong result in one of the two thread orders.

#include "scheduler.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "fiber.h"

namespace ff::emulator {

Position position;

namespace {

constexpr unsigned kMaxThreads = 1024;

enum class State { kReady, kInWarpInstruction, kAtBarrier, kReturned };

struct Thread {
  Fiber fiber;
  State state;
  Site site;
  bool predicate;
  unsigned mask;
  WarpInstruction instruction;
  void* operands;
};

Thread threads[kMaxThreads];
unsigned usable_fibers = 0;
void (*kernel)(const void*);
const void* kernel_params;
bool reverse_order;
int barrier_count;
char fault[512];

unsigned in_order(unsigned i, unsigned count) { return reverse_order ? count - 1 - i : i; }

bool same(Site a, Site b) {
  return a.line == b.line && (a.file == b.file || std::strcmp(a.file, b.file) == 0);
}

void report(Site site, unsigned thread, const char* message) {
  std::snprintf(fault, sizeof fault, "%s (%s:%d, thread %u of block %u, %u, %u)", message,
                site.file, site.line, thread, position.block.x, position.block.y, position.block.z);
}

void wait(State state, Site site) {
  Thread& self = threads[position.thread.x];
  self.state = state;
  self.site = site;
  Fiber::suspend();
}

// Fibers outlive blocks and launches: starting one is dear under AddressSanitizer.
void run_kernels() {
  for (;;) {
    kernel(kernel_params);
    wait(State::kReturned, {});
  }
}

// Completes the instruction that `lane` waits in, if all its lanes have arrived or returned. They
// must come from one line of source, since before sm_70 they must execute one instruction.
bool complete(Thread* warp, const Thread& lane) {
  void* operands[32] = {};
  for (int i = 0; i < 32; ++i) {
    const Thread& other = warp[i];
    if (!(lane.mask >> i & 1) || other.state == State::kReturned) continue;
    if (other.state != State::kInWarpInstruction || other.mask != lane.mask ||
        other.instruction != lane.instruction || !same(other.site, lane.site)) {
      return false;
    }
    operands[i] = other.operands;
  }
  if (const char* message = lane.instruction(operands)) report(lane.site, &lane - threads, message);
  for (int i = 0; i < 32; ++i) {
    if (operands[i]) warp[i].state = State::kReady;
  }
  return true;
}

// Until each lane is at a barrier or has returned.
void run_warp(Thread* warp) {
  for (;;) {
    for (unsigned i = 0; i < 32 && !*fault; ++i) {
      Thread& lane = warp[in_order(i, 32)];
      if (lane.state != State::kReady) continue;
      position.thread.x = &lane - threads;
      lane.fiber.resume();
    }
    const Thread* stuck = nullptr;
    bool progress = false;
    for (unsigned i = 0; i < 32 && !*fault; ++i) {
      if (warp[i].state != State::kInWarpInstruction) continue;
      if (complete(warp, warp[i])) {
        progress = true;
      } else {
        stuck = &warp[i];
      }
    }
    if (progress && !*fault) continue;
    if (stuck && !*fault) {
      report(stuck->site, stuck - threads, "not all lanes of the mask reach this warp instruction");
    }
    return;
  }
}

// False when every thread has returned.
bool release_barrier(unsigned count) {
  const Thread* first = nullptr;
  barrier_count = 0;
  for (unsigned i = 0; i < count; ++i) {
    Thread& thread = threads[i];
    if (thread.state != State::kAtBarrier) continue;
    if (!first) first = &thread;
    if (!same(thread.site, first->site)) {
      report(thread.site, i, "the threads of a block wait at different barriers");
      return false;
    }
    barrier_count += thread.predicate;
    thread.state = State::kReady;
  }
  return first;
}

void run_block(unsigned count) {
  for (unsigned i = 0; i < count; ++i) threads[i].state = State::kReady;
  do {
    for (unsigned i = 0; i < count / 32 && !*fault; ++i) {
      run_warp(threads + 32 * in_order(i, count / 32));
    }
  } while (!*fault && release_barrier(count));
}

// A block finds it full of NaN, in all three float formats. So are the margins on both sides, where
// a stray write shows even without AddressSanitizer.
class SharedMemory {
 public:
  explicit SharedMemory(unsigned bytes) : bytes_(bytes) {
    std::memset(storage_, kUntouched, 2 * kMargin + bytes);
#ifdef FF_SANITIZED
    __asan_poison_memory_region(storage_, kMargin);
    __asan_poison_memory_region(data() + bytes_, kMargin);
#endif
  }

  ~SharedMemory() { unpoison(); }

  unsigned char* data() { return storage_ + kMargin; }
  void scramble() { std::memset(data(), kUntouched, bytes_); }

  bool overrun() {
    unpoison();
    const auto untouched = [](const unsigned char* margin) {
      return *margin == kUntouched && std::memcmp(margin, margin + 1, kMargin - 1) == 0;
    };
    return !untouched(storage_) || !untouched(data() + bytes_);
  }

 private:
  void unpoison() {
#ifdef FF_SANITIZED
    __asan_unpoison_memory_region(storage_, 2 * kMargin + bytes_);
#endif
  }

  static constexpr unsigned kMargin = 32 * 1024, kMaxBytes = 256 * 1024;
  static constexpr unsigned char kUntouched = 0xff;
  alignas(128) static inline unsigned char storage_[2 * kMargin + kMaxBytes];
  unsigned bytes_;
};

}  // namespace

void fail(Site site, const char* message) {
  report(site, position.thread.x, message);
  Fiber::suspend();
  std::abort();
}

int barrier(Site site, bool predicate) {
  threads[position.thread.x].predicate = predicate;
  wait(State::kAtBarrier, site);
  return barrier_count;
}

void converge(Site site, unsigned mask, WarpInstruction instruction, void* operands) {
  if (!(mask >> position.thread.x % 32 & 1)) fail(site, "a lane is missing from its own mask");
  Thread& self = threads[position.thread.x];
  self.mask = mask;
  self.instruction = instruction;
  self.operands = operands;
  wait(State::kInWarpInstruction, site);
}

// Returns a fault or null. The caller has checked the card's limits, and holds a lock.
extern "C" const char* ff_run_grid(void (*entry)(const void*), const void* params,
                                   unsigned architecture, unsigned x, unsigned y, unsigned z,
                                   unsigned thread_count, unsigned shared_bytes) {
  const char* order = std::getenv("FASTFORMER_CUDA_THREAD_ORDER");
  reverse_order = order && std::strcmp(order, "reverse") == 0;
  if (order && *order && !reverse_order && std::strcmp(order, "forward") != 0) {
    return "FASTFORMER_CUDA_THREAD_ORDER must be forward or reverse";
  }
  for (; usable_fibers < thread_count; ++usable_fibers) {
    if (!threads[usable_fibers].fiber.reset(run_kernels, usable_fibers)) return "out of memory";
  }
  SharedMemory shared(shared_bytes);
  kernel = entry;
  kernel_params = params;
  position = {{}, {}, {thread_count, 1, 1}, {x, y, z}, shared.data(), shared_bytes, architecture};
  *fault = '\0';
  for (uint64_t i = 0; i < uint64_t{x} * y * z && !*fault; ++i) {
    position.block = {in_order(i % x, x), in_order(i / x % y, y), in_order(i / x / y, z)};
    shared.scramble();
    run_block(thread_count);
  }
  if (*fault) {
    usable_fibers = 0;
    return fault;
  }
  return shared.overrun() ? "a thread wrote outside shared memory" : nullptr;
}

}  // namespace ff::emulator
