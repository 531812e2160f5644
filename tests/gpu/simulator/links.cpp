#include "links.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "simulator.h"

namespace sim {
namespace {

struct Header {
  Lane lane;
  uint64_t number, bytes;
};

struct Address {
  sockaddr_un name{.sun_family = AF_UNIX};

  Address(uint64_t id, int rank) {
    // The name is abstract because its first byte stays 0.
    snprintf(name.sun_path + 1, sizeof(name.sun_path) - 1, "simulated-nccl-%lx-%d", id, rank);
  }

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&name); }
};

int checked(int result, const char* call) {
  if (result < 0) fail(std::string("NCCL's ") + call + " failed: " + strerror(errno));
  return result;
}

int new_socket() { return checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket()"); }

// A write to a peer that has left is dropped. Whoever waits for that peer reports it.
void write_all(int socket, const void* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const char* rest = static_cast<const char*>(data) + done;
    const ssize_t count = TEMP_FAILURE_RETRY(send(socket, rest, bytes - done, MSG_NOSIGNAL));
    if (count < 0) return;
    done += count;
  }
}

bool read_all(int socket, void* data, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(socket, static_cast<char*>(data) + done, bytes - done));
    if (count <= 0) return false;
    done += count;
  }
  return true;
}

}  // namespace

Links::Links(uint64_t id, int rank, int size) : rank_(rank), sockets_(size, -1), left_(size) {
  const int listener = new_socket();
  checked(bind(listener, Address(id, rank).get(), sizeof(sockaddr_un)), "bind()");
  checked(listen(listener, size), "listen()");
  for (int peer = 0; peer < rank; ++peer) {
    sockets_[peer] = new_socket();
    while (connect(sockets_[peer], Address(id, peer).get(), sizeof(sockaddr_un))) usleep(2000);
    write_all(sockets_[peer], &rank, sizeof(rank));
  }
  for (int count = rank + 1; count < size; ++count) {
    const int socket = checked(TEMP_FAILURE_RETRY(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC)), "accept()");
    int peer;
    if (!read_all(socket, &peer, sizeof(peer))) fail("A rank left while its NCCL communicator was set up.");
    sockets_.at(peer) = socket;
  }
  close(listener);
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank) receivers_.emplace_back(&Links::receive, this, peer);
  }
}

Links::~Links() {
  for (int socket : sockets_) {
    if (socket >= 0) shutdown(socket, SHUT_RDWR);
  }
  for (std::thread& receiver : receivers_) receiver.join();
  for (int socket : sockets_) {
    if (socket >= 0) close(socket);
  }
}

void Links::post(int peer, Lane lane, uint64_t number, std::string_view content) {
  if (peer == rank_) return deliver({peer, lane, number}, std::string(content));
  const Header header{lane, number, content.size()};
  std::string message(reinterpret_cast<const char*>(&header), sizeof(header));
  message += content;
  std::lock_guard lock(posting_);
  write_all(sockets_[peer], message.data(), message.size());
}

bool Links::has(int peer, Lane lane, uint64_t number) {
  std::lock_guard lock(mutex_);
  return inbox_.contains({peer, lane, number});
}

std::optional<std::string> Links::first_in(int peer, Lane lane) {
  std::lock_guard lock(mutex_);
  const auto found = inbox_.lower_bound({peer, lane, 0});
  if (found == inbox_.upper_bound({peer, lane, UINT64_MAX})) return {};
  return found->second;
}

std::string Links::take(int peer, Lane lane, uint64_t number) {
  const Key key{peer, lane, number};
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return inbox_.contains(key) || left_[peer]; });
  if (!inbox_.contains(key)) fail("Rank " + std::to_string(peer) + " has left its NCCL communicator.");
  return std::move(inbox_.extract(key).mapped());
}

bool Links::has_left(int peer) {
  std::lock_guard lock(mutex_);
  return left_[peer];
}

uint64_t Links::changes() {
  std::lock_guard lock(mutex_);
  return changes_;
}

void Links::wait_for_change(uint64_t seen) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return changes_ != seen; });
}

void Links::wake() {
  {
    std::lock_guard lock(mutex_);
    ++changes_;
  }
  changed_.notify_all();
}

void Links::receive(int peer) {
  const int socket = sockets_[peer];
  for (Header header; read_all(socket, &header, sizeof(header));) {
    std::string content(header.bytes, '\0');
    if (!read_all(socket, content.data(), content.size())) break;
    deliver({peer, header.lane, header.number}, std::move(content));
  }
  {
    std::lock_guard lock(mutex_);
    left_[peer] = true;
  }
  wake();
}

void Links::deliver(const Key& key, std::string content) {
  {
    std::lock_guard lock(mutex_);
    inbox_[key] = std::move(content);
  }
  wake();
}

}  // namespace sim
