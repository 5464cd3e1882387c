// The packing routines that several kernels share, compiled once.
#include "matmul/packing.h"

namespace ff::FF_ISA {

FF_PACKING(, FloatMath, kOverColumns)
FF_PACKING(, FloatMath, kOverRows)
#if defined(FF_PAIRS)
FF_PACKING(, PairMath, kOverColumns)
FF_PACKING(, PairMath, kOverRows)
#endif

}  // namespace ff::FF_ISA
