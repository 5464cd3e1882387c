// Prints what becomes of the tile registers' state, for test_amx_state.py.
#include <signal.h>

#include <cstdio>
#include <cstring>

#include "amx/lease.h"

using namespace ff::FF_ISA::amx;

template <class Action>
void report(const char* name, Action action) {
  try {
    std::printf("%s: %s\n", name, action() ? "yes" : "no");
  } catch (const std::exception& error) {
    std::printf("%s: %s\n", name, error.what());
  }
}

bool is_restored(const Config& before) {
  configure(before);
  {
    const Lease lease;
  }
  const Config after = configuration();
  return !std::memcmp(&before, &after, sizeof after);
}

int main() {
#if defined(FF_EMULATE_AVX512)
  Config narrow = whole_tiles(), tall = whole_tiles();
  narrow.row_bytes[1] = 32, tall.rows[7] = 17;
  report("unasked", [] { return configure(whole_tiles()), zero<0>(), true; });
  report("another configuration returns", [&] { return is_restored(narrow); });
  report("mismatched", [] { return multiply_add<0, 1, 2>(), true; });
  report("none returns", [] { return is_restored({}); });
  report("released", [] { return zero<0>(), true; });
  report("too tall", [&] { return configure(tall), true; });
#else
  // Linux refuses where the CPU has no tiles, and also where a signal's stack has no room for them.
  static char stack[8192];
  const stack_t small = {stack, 0, sizeof stack};
  sigaltstack(&small, nullptr);
  report("leased", [] { return Lease(), true; });
#endif
}
