// Attention: one algorithm (forward.cuh, backward.cuh) over either tile product. A kernel is, for
// instance, `attention::forward<Config, attention::fma::Forward>`, where Config has:
//
//   Element          the storage type
//   kHead            the head size, rounded up to a power of two
//   kQueries, kKeys  the tile of scores
//   kWarps           in a block
//   kPanel           the head columns that the FMA product holds in shared memory at a time
//   kPlain           there is no pair mask or score term, so their code is left out
//   kRelative        there is a relative bias, whose code would crowd the other kernels' registers
#pragma once

#include "attention/backward.cuh"
#include "attention/fma_schedule.cuh"
#include "attention/forward.cuh"
#include "attention/mma_schedule.cuh"
