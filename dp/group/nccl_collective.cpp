#include "samedraw/dp/nccl_collective.h"
#include "sampling/support/refuse.h"

namespace samedraw::dp {
namespace {

void check(ncclResult_t result) {
  if (result != ncclSuccess) {
    throw std::runtime_error(concat("NCCL failed: ", ncclGetErrorString(result)));
  }
}

// Between GPUs of one process, NCCL before 2.23 writes straight into the receiver's buffer. Ours
// come from a memory pool, which no other GPU may access. Later releases write straight into a
// buffer only if it was registered with them.
void check_version() {
  constexpr int kOldest = 22300;  // not NCCL_VERSION(2, 23, 0), which old headers encode otherwise
  int version = 0;
  check(ncclGetVersion(&version));
  if (version >= kOldest) return;
  const int scale = version < 10000 ? 1000 : 10000;  // the code gained a digit in 2.9
  refuse("NcclCollective needs NCCL 2.23 or later, but ", version / scale, ".",
         version % scale / 100, ".", version % 100,
         " is loaded, which writes straight into memory that another GPU cannot access");
}

}  // namespace

NcclCollective::NcclCollective(ncclComm_t communicator) : communicator_(communicator) {
  if (communicator == nullptr) refuse("the NCCL communicator is null");
  check_version();
  check(ncclCommUserRank(communicator, &rank_));
  check(ncclCommCount(communicator, &size_));
}

void NcclCollective::all_to_all(const Transfer& transfer) {
  ncclResult_t result = ncclSuccess;
  check(ncclCommGetAsyncError(communicator_, &result));
  check(result);
  auto* stream = static_cast<cudaStream_t>(transfer.stream);
  std::byte* next = transfer.received;
  check(ncclGroupStart());
  for (int peer = 0; peer < size_ && result == ncclSuccess; ++peer) {
    const ByteSpan sent = transfer.sends[peer];
    const std::size_t expected = transfer.received_bytes[peer];
    if (!sent.empty()) {
      result = ncclSend(sent.data(), sent.size(), ncclUint8, peer, communicator_, stream);
    }
    if (expected > 0 && result == ncclSuccess) {
      result = ncclRecv(next, expected, ncclUint8, peer, communicator_, stream);
    }
    next += expected;
  }
  // The group is closed even after an error, or it would swallow the thread's later NCCL calls.
  const ncclResult_t closed = ncclGroupEnd();
  check(result);
  check(closed);
}

}  // namespace samedraw::dp
