// A thread's use of the tile registers, real or emulated.
#pragma once

#include <system_error>

#if defined(FF_EMULATE_AVX512)
#include "amx/emulated.h"
#else
#include "amx/hardware.h"
#endif

namespace ff::FF_ISA::amx {

// Makes every tile whole, and at its end puts back the configuration that it found, or none: torch
// remembers which one it last gave each thread for oneDNN's kernels, and does not load it again.
class Lease {
 public:
  Lease() {
    static const int refusal = ask_permission();
    if (refusal) {
      throw std::system_error(refusal, std::generic_category(),
                              "Linux refused this process AMX's tiles, so FASTFORMER_CPU_ISA must "
                              "name another instruction set; arch_prctl says");
    }
    found_ = configuration();
    configure(whole_tiles());
  }
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { configure(found_); }

 private:
  Config found_;
};

}  // namespace ff::FF_ISA::amx
