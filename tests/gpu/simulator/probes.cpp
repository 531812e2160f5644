// The other half of probes.py: a log of what the host asks of the device, and gates that hold streams back.
#include <unistd.h>

#include <future>
#include <utility>

#include "simulator.h"

namespace sim {
namespace {

struct Gate {
  std::promise<void> opening;
  std::shared_future<void> opened = opening.get_future().share();

  void hold(Stream& stream) {
    stream.push(Job::kBookkeeping, [opened = opened] { opened.wait(); });
  }
};

struct State {
  std::mutex mutex;
  // Each entry is a line of JSON: the name of a list in probes.Log, and then the fields of an item.
  std::deque<std::string> log;
  std::atomic<int> recordings = 0;
  std::set<Gate*> gates_for_collectives;
};

State& state = *new State;
thread_local int copy_scopes = 0;
thread_local bool copy_has_waited = false;

std::string json(bool value) { return value ? "true" : "false"; }
std::string json(const char* text) { return '"' + std::string(text) + '"'; }
std::string json(std::integral auto number) { return std::to_string(number); }

void note(const char* list, auto... fields) {
  if (!state.recordings) return;
  std::lock_guard lock(state.mutex);
  state.log.push_back("[" + json(list) + ((", " + json(fields)) + ...) + "]");
}

}  // namespace

CopyScope::CopyScope() {
  if (!copy_scopes++) copy_has_waited = false;
}

CopyScope::~CopyScope() { --copy_scopes; }

void note_wait(const char* kind, const Mark& mark) {
  if (copy_scopes && std::string_view(kind) != "device") {
    if (std::exchange(copy_has_waited, true)) return;
    kind = "copy";
  }
  note("waits", kind, mark.stream && mark.default_work == mark.stream->device.default_stream().end().default_work);
}

void note_copy(size_t bytes, bool to_device, bool pinned) { note("copies", bytes, to_device, pinned); }

void note_collective(const char* name, uint64_t communicator, size_t bytes, int peer) {
  note("collectives", name, communicator, bytes, peer, gettid());
}

void stall_if_collectives_are_stalled(Stream& stream) {
  std::lock_guard lock(state.mutex);
  for (Gate* gate : state.gates_for_collectives) gate->hold(stream);
}

extern "C" {

void simulator_record(bool starting) { state.recordings += starting ? 1 : -1; }

uint64_t simulator_launches() { return launches; }

size_t simulator_log_length() {
  std::lock_guard lock(state.mutex);
  return state.log.size();
}

const char* simulator_log_entry(size_t index) {
  std::lock_guard lock(state.mutex);
  return state.log.at(index).c_str();
}

bool simulator_swap_lazy_loading(bool enabled) { return lazy_loading.exchange(enabled); }

void simulator_load_kernel(int index) {
  Device& device = *devices().at(index);
  device.enter();
  if (lazy_loading) device.synchronize_exclusively();
}

void* simulator_stall_stream(int device, void* stream) {
  auto* gate = new Gate;
  gate->hold(stream_of(stream, device));
  return gate;
}

void* simulator_stall_collectives() {
  std::lock_guard lock(state.mutex);
  return *state.gates_for_collectives.insert(new Gate).first;
}

void simulator_release(void* handle) {
  std::unique_ptr<Gate> gate(static_cast<Gate*>(handle));
  std::lock_guard lock(state.mutex);
  state.gates_for_collectives.erase(gate.get());
  gate->opening.set_value();
}

}  // extern "C"
}  // namespace sim
