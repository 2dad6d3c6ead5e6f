#include <algorithm>
#include <functional>

#include "sampling/cpu/kernels.h"

namespace samedraw {

void sort_keys(Key* keys, int count) { std::sort(keys, keys + count, std::greater<>()); }

}  // namespace samedraw
