// What an emulated kernel may ask of the scheduler. No standard header: kernels compile faster.
#pragma once

#pragma GCC visibility push(default)

struct uint3 {
  unsigned x, y, z;
};

namespace ff::emulator {

// A place in the kernel's source.
struct Site {
  const char* file;
  int line;
};

struct Position {
  uint3 thread, block, block_size, grid_size;
  unsigned char* shared;
  unsigned shared_bytes;
  unsigned architecture;  // 60 for sm_60
};

// Of the thread that is running.
extern Position position;

// Ends the launch with this message.
[[noreturn]] void fail(Site site, const char* message);

// Waits for all threads of the block that have not returned. Gives how many passed true.
int barrier(Site site, bool predicate);

// Completes a warp-wide instruction. `lanes` points to each lane's operands, or is null for a lane
// that takes no part. Returns a fault or null.
using WarpInstruction = const char* (*)(void* const (&lanes)[32]);

// Waits for the lanes of `mask`, and then runs the instruction once for all of them.
void converge(Site site, unsigned mask, WarpInstruction instruction, void* operands);

}  // namespace ff::emulator

#pragma GCC visibility pop

// As a default argument, this is the caller's site.
#define FF_CALLER ff::emulator::Site site = {__builtin_FILE(), __builtin_LINE()}
