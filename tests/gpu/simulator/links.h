// Carries messages between the ranks of one communicator, over Unix sockets with abstract names, which leave no files.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

namespace sim {

// Messages from one rank to another are numbered within each lane.
enum class Lane : uint64_t { kSetUp, kCollective, kCollectiveData, kSend, kRecv, kSendData };

class Links {
 public:
  // Returns once every other rank has made the same call.
  Links(uint64_t id, int rank, int size);
  ~Links();

  // A thread of the peer's receives all the time, so this doesn't wait for the peer's program.
  void post(int peer, Lane lane, uint64_t number, std::string_view content);
  bool has(int peer, Lane lane, uint64_t number);
  std::optional<std::string> first_in(int peer, Lane lane);
  // Waits for the message.
  std::string take(int peer, Lane lane, uint64_t number);
  bool has_left(int peer);

  // A count of all that has happened, with which to wait for the next thing without missing one.
  uint64_t changes();
  void wait_for_change(uint64_t seen);
  void wake();

 private:
  using Key = std::tuple<int, Lane, uint64_t>;

  void receive(int peer);
  void deliver(const Key& key, std::string content);

  const int rank_;
  std::vector<int> sockets_;
  std::vector<std::thread> receivers_;
  std::mutex mutex_, posting_;
  std::condition_variable changed_;
  uint64_t changes_ = 0;
  std::map<Key, std::string> inbox_;
  std::vector<bool> left_;
};

}  // namespace sim
