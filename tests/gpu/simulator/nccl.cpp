// NCCL. A group of calls is one job on its stream. Each call announces itself to its peers, and only when they have all
// announced the same does it read its input. So it blocks its stream until the peers arrive, as NCCL's kernels do.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "links.h"
#include "reductions.h"
#include "simulator.h"

using namespace sim;

namespace {

constexpr int kSuccess = 0, kInvalidArgument = 4, kInvalidUsage = 5;
constexpr int kNoPeer = -1, kNoColor = -1;

struct UniqueId {
  uint64_t value;
  char unused[120];
};

struct Communicator {
  Communicator(uint64_t id, int rank, int size) : id(id), rank(rank), size(size), links(new Links(id, rank, size)) {}

  // Gathers a value from every rank, on the host.
  template <class T>
  std::vector<T> exchange(const T& mine) {
    const uint64_t number = exchanges++;
    for (int peer = 0; peer < size; ++peer) {
      links->post(peer, Lane::kSetUp, number, {reinterpret_cast<const char*>(&mine), sizeof(T)});
    }
    std::vector<T> all(size);
    for (int peer = 0; peer < size; ++peer) {
      memcpy(&all[peer], links->take(peer, Lane::kSetUp, number).data(), sizeof(T));
    }
    return all;
  }

  const uint64_t id;
  const int rank, size, device = current_device;
  std::shared_ptr<Links> links;
  std::atomic<bool> aborted = false;
  uint64_t exchanges = 0;

  std::mutex launching;
  std::map<std::pair<Lane, int>, uint64_t> calls_so_far;
  // NCCL runs a communicator's calls in the order of their launch, even on different streams.
  Mark last_launch;
};

struct Call {
  Communicator* communicator;
  void* stream;
  const char* name;
  // The larger of this rank's two buffers.
  size_t bytes;
  // What the peers' calls have to agree on.
  std::string signature;
  // The bytes that go to a peer, and what to do with those that have come from all the peers.
  std::function<std::string_view(int peer)> outgoing;
  std::function<void(const std::vector<std::string>&)> finish;
  Lane lane = Lane::kCollective;
  int peer = kNoPeer;

  uint64_t number = 0;
  enum { kAnnounced, kSent, kFinished } stage = kAnnounced;

  std::vector<int> peers() const {
    if (peer != kNoPeer) return {peer};
    std::vector<int> all(communicator->size);
    std::iota(all.begin(), all.end(), 0);
    return all;
  }

  Lane peers_lane() const { return lane == Lane::kSend ? Lane::kRecv : lane == Lane::kRecv ? Lane::kSend : lane; }
  Lane data_lane() const { return lane == Lane::kCollective ? Lane::kCollectiveData : Lane::kSendData; }
  std::string description() const { return peer == kNoPeer ? signature : name + signature.substr(signature.find(' ')); }
};

thread_local int group_depth = 0;
thread_local std::vector<Call> group;

[[noreturn]] void fail_between(const Call& call, int peer, const std::string& what_the_peer_did) {
  fail("NCCL rank " + std::to_string(call.communicator->rank) + " has called " + call.description() + ", but rank " +
       std::to_string(peer) + " " + what_the_peer_did + ".");
}

// Whether every peer's message is here. It fails if one can never come.
bool have_arrived(const Call& call, Links& links, Lane lane, bool group_has_collectives) {
  bool all = true;
  for (int peer : call.peers()) {
    // These are read first, since a message that was sent before either of them is then sure to be here.
    const bool left = links.has_left(peer);
    const auto collective = group_has_collectives ? std::nullopt : links.first_in(peer, Lane::kCollective);
    if (links.has(peer, lane, call.number)) continue;
    if (collective) fail_between(call, peer, "has called " + *collective);
    if (left && !call.communicator->aborted) fail_between(call, peer, "has left the communicator");
    all = false;
  }
  return all;
}

void advance(Call& call, Links& links, bool group_has_collectives) {
  if (call.stage == Call::kAnnounced && have_arrived(call, links, call.peers_lane(), group_has_collectives)) {
    for (int peer : call.peers()) {
      const std::string theirs = links.take(peer, call.peers_lane(), call.number);
      if (theirs != call.signature) fail_between(call, peer, "has called " + theirs);
    }
    if (call.outgoing) {
      for (int peer : call.peers()) links.post(peer, call.data_lane(), call.number, call.outgoing(peer));
    }
    call.stage = call.finish ? Call::kSent : Call::kFinished;
  }
  if (call.stage == Call::kSent && have_arrived(call, links, call.data_lane(), group_has_collectives)) {
    std::vector<std::string> parts;
    for (int peer : call.peers()) parts.push_back(links.take(peer, call.data_lane(), call.number));
    call.finish(parts);
    call.stage = Call::kFinished;
  }
}

void run(std::vector<Call>& calls, Links& links) {
  const Communicator& communicator = *calls[0].communicator;
  const bool has_collectives = std::ranges::any_of(calls, [](const Call& call) { return call.peer == kNoPeer; });
  for (const Call& call : calls) {
    for (int peer : call.peers()) links.post(peer, call.lane, call.number, call.signature);
  }
  for (;;) {
    const uint64_t seen = links.changes();
    if (communicator.aborted) return;
    for (Call& call : calls) advance(call, links, has_collectives);
    if (std::ranges::all_of(calls, [](const Call& call) { return call.stage == Call::kFinished; })) return;
    links.wait_for_change(seen);
  }
}

// All these calls are of one communicator. If they name several streams, the group is a barrier between those.
void launch_together(std::vector<Call> calls) {
  Communicator& communicator = *calls[0].communicator;
  std::vector<Stream*> streams;
  for (const Call& call : calls) streams.push_back(&stream_of(call.stream, communicator.device));
  Stream& first = *streams[0];

  std::lock_guard lock(communicator.launching);
  if (!communicator.links) fail(std::string("NCCL's ") + calls[0].name + " was called on a closed communicator.");
  for (Call& call : calls) call.number = communicator.calls_so_far[{call.lane, call.peer}]++;
  for (Stream* stream : streams) first.follow(stream->end());
  first.follow(communicator.last_launch);
  stall_if_collectives_are_stalled(first);
  auto job = [calls = std::move(calls), links = communicator.links]() mutable { run(calls, *links); };
  communicator.last_launch = first.push(Job::kTransfer, std::move(job));
  for (Stream* stream : streams) stream->follow(communicator.last_launch);
}

void launch_group() {
  while (!group.empty()) {
    const Communicator* communicator = group[0].communicator;
    const auto others = std::stable_partition(group.begin(), group.end(),
                                              [&](const Call& call) { return call.communicator == communicator; });
    launch_together({group.begin(), others});
    group.erase(group.begin(), others);
  }
}

int submit(Call call) {
  if (call.peer >= call.communicator->size) return kInvalidArgument;
  note_collective(call.name, call.communicator->id, call.bytes, call.peer);
  if (!kRunsKernels) return ++launches, kSuccess;
  group.push_back(std::move(call));
  if (!group_depth) launch_group();
  return kSuccess;
}

std::string signature(const char* name, size_t count, int type, int reduction = -1, int root = -1) {
  return std::string(name) + " of " + std::to_string(count) + " " + kDataTypes[type].name +
         (reduction < 0 ? "" : std::string(" by ") + kReductionNames[reduction]) +
         (root < 0 ? "" : " with root " + std::to_string(root));
}

// Each peer gets `bytes`: the same ones if `stride` is 0, and otherwise its own part.
auto parts_of(const char* source, size_t bytes, size_t stride = 0) {
  return [=](int peer) { return std::string_view(source + peer * stride, bytes); };
}

auto concatenate_into(char* target) {
  return [=](const std::vector<std::string>& parts) {
    char* next = target;
    for (const std::string& part : parts) next = std::ranges::copy(part, next).out;
  };
}

auto reduce_into(char* target, int type, int reduction) {
  return [=](const std::vector<std::string>& parts) { kDataTypes[type].reduce(parts, Reduction(reduction), target); };
}

int join(Communicator** result, uint64_t id, int rank, int size) {
  Device& device = stream_of(nullptr).device;
  auto* communicator = new Communicator(id, rank, size);
  // NCCL loads its kernels here, and not when it first launches them.
  device.load("nccl");
  const char* host = getenv("NCCL_HOSTID");
  const size_t place = std::hash<std::string>()(std::to_string(device.physical_index) + " " + (host ? host : ""));
  if (std::ranges::count(communicator->exchange(place), place) > 1) {
    fail("Two ranks of an NCCL communicator are on GPU " + std::to_string(device.physical_index) +
         ". Give each its own, or give them different values of NCCL_HOSTID.");
  }
  *result = communicator;
  return kSuccess;
}

Mark last_launch(Communicator& communicator) {
  std::lock_guard lock(communicator.launching);
  return communicator.last_launch;
}

// The communicator itself stays, since queued jobs refer to it.
int disconnect(Communicator& communicator) {
  std::lock_guard lock(communicator.launching);
  if (communicator.links) communicator.links->wake();
  communicator.links.reset();
  return kSuccess;
}

}  // namespace

extern "C" {

// Communicators.

int ncclGetUniqueId(UniqueId* id) {
  std::random_device random;
  *id = {uint64_t{random()} << 32 | random()};
  return kSuccess;
}

int ncclCommInitRank(Communicator** result, int size, UniqueId id, int rank) {
  return join(result, id.value, rank, size);
}

int ncclCommInitRankConfig(Communicator** result, int size, UniqueId id, int rank, void*) {
  return join(result, id.value, rank, size);
}

int ncclCommSplit(Communicator* parent, int color, int key, Communicator** result, void*) {
  struct Choice {
    int color, key, rank;
    auto operator<=>(const Choice&) const = default;
  };
  const Choice mine{color, key, parent->rank};
  std::vector<Choice> members = parent->exchange(mine);
  *result = nullptr;
  if (color == kNoColor) return kSuccess;
  std::erase_if(members, [&](const Choice& choice) { return choice.color != color; });
  const int rank = std::ranges::count_if(members, [&](const Choice& choice) { return choice < mine; });
  const auto name = std::to_string(parent->id) + " " + std::to_string(parent->exchanges) + " " + std::to_string(color);
  return join(result, std::hash<std::string>()(name), rank, members.size());
}

int ncclCommFinalize(Communicator* communicator) {
  last_launch(*communicator).wait();
  return kSuccess;
}

int ncclCommDestroy(Communicator* communicator) {
  ncclCommFinalize(communicator);
  return disconnect(*communicator);
}

int ncclCommAbort(Communicator* communicator) {
  communicator->aborted = true;
  return disconnect(*communicator);
}

int ncclCommCount(Communicator* communicator, int* size) {
  *size = communicator->size;
  return kSuccess;
}

int ncclCommUserRank(Communicator* communicator, int* rank) {
  *rank = communicator->rank;
  return kSuccess;
}

int ncclCommGetAsyncError(Communicator*, int* status) { return *status = kSuccess; }
const char* ncclGetLastError(Communicator*) { return ""; }

// Groups.

int ncclGroupStart() {
  ++group_depth;
  return kSuccess;
}

int ncclGroupEnd() {
  if (!group_depth) return kInvalidUsage;
  if (!--group_depth) launch_group();
  return kSuccess;
}

// Collectives.

int ncclAllGather(const char* source, char* target, size_t count, int type, Communicator* communicator, void* stream) {
  const size_t bytes = count * kDataTypes[type].bytes;
  // DDP compares the ranks' numbers of parameters this way. Without kernels, all ranks are taken to be alike.
  for (int peer = 0; !kRunsKernels && bytes <= kLargestKeptCopy && peer < communicator->size; ++peer) {
    memmove(target + peer * bytes, source, bytes);
  }
  return submit({communicator, stream, "all_gather", bytes * communicator->size, signature("all_gather", count, type),
                 parts_of(source, bytes), concatenate_into(target)});
}

int ncclAlltoAll(const char* source, char* target, size_t count, int type, Communicator* communicator, void* stream) {
  const size_t bytes = count * kDataTypes[type].bytes;
  return submit({communicator, stream, "all_to_all", bytes * communicator->size, signature("all_to_all", count, type),
                 parts_of(source, bytes, bytes), concatenate_into(target)});
}

int ncclBroadcast(const char* source, char* target, size_t count, int type, int root, Communicator* communicator,
                  void* stream) {
  const size_t bytes = count * kDataTypes[type].bytes;
  return submit({communicator, stream, "broadcast", bytes, signature("broadcast", count, type, -1, root),
                 parts_of(source, communicator->rank == root ? bytes : 0), concatenate_into(target)});
}

int ncclBcast(char* buffer, size_t count, int type, int root, Communicator* communicator, void* stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, communicator, stream);
}

int ncclAllReduce(const char* source, char* target, size_t count, int type, int reduction, Communicator* communicator,
                  void* stream) {
  if (reduction >= kReductions) return kInvalidArgument;
  const size_t bytes = count * kDataTypes[type].bytes;
  return submit({communicator, stream, "all_reduce", bytes, signature("all_reduce", count, type, reduction),
                 parts_of(source, bytes), reduce_into(target, type, reduction)});
}

int ncclReduce(const char* source, char* target, size_t count, int type, int reduction, int root,
               Communicator* communicator, void* stream) {
  if (reduction >= kReductions) return kInvalidArgument;
  const size_t bytes = count * kDataTypes[type].bytes;
  // The other ranks receive nothing, and so write nothing.
  auto to_root = [=](int peer) { return std::string_view(source, peer == root ? bytes : 0); };
  return submit({communicator, stream, "reduce", bytes, signature("reduce", count, type, reduction, root), to_root,
                 reduce_into(target, type, reduction)});
}

int ncclReduceScatter(const char* source, char* target, size_t count, int type, int reduction,
                      Communicator* communicator, void* stream) {
  if (reduction >= kReductions) return kInvalidArgument;
  const size_t bytes = count * kDataTypes[type].bytes;
  return submit({communicator, stream, "reduce_scatter", bytes * communicator->size,
                 signature("reduce_scatter", count, type, reduction), parts_of(source, bytes, bytes),
                 reduce_into(target, type, reduction)});
}

int ncclSend(const char* source, size_t count, int type, int peer, Communicator* communicator, void* stream) {
  const size_t bytes = count * kDataTypes[type].bytes;
  return submit({communicator, stream, "send", bytes, signature("send/recv", count, type), parts_of(source, bytes),
                 nullptr, Lane::kSend, peer});
}

int ncclRecv(char* target, size_t count, int type, int peer, Communicator* communicator, void* stream) {
  return submit({communicator, stream, "recv", count * kDataTypes[type].bytes, signature("send/recv", count, type),
                 nullptr, concatenate_into(target), Lane::kRecv, peer});
}

}  // extern "C"
