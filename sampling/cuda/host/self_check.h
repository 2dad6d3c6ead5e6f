// Guards the promise of equal bits against a compiler, driver or device that breaks it.
#pragma once

#include "sampling/device/backend.h"

namespace samedraw::cuda {

// Steps and scores a small built-in batch on `backend` and on the CPU, and throws unless every byte
// agrees.
void check_against_cpu(Backend& backend, int multiprocessors);

}  // namespace samedraw::cuda
