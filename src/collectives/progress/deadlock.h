#pragma once

#include <memory>
#include <string>

namespace shoal {

class Communicator;
class Group;

// Watches one wait for a deadlock between two ranks: each one's main thread is blocked in a call
// that the other has not started. Every wait inside a group has its own watch. Make one yourself
// where the main thread waits for another thread, which makes the calls on `waiting_on`:
//
//     DeadlockWatch watch(comm);
//     while (!changed.wait_for(lock, health_check_interval, is_done)) {
//       lock.unlock();
//       watch.check();  // Or, in a wait that may end early: if (watch.is_deadlocked()) break;
//       lock.lock();
//     }
//
// A watch costs nothing until it is first asked, and must then be asked about 20 times a second,
// since asking is also what tells the peers of the wait. It needs about 0.2 s to find a deadlock,
// and finds none on a thread other than the main one. It must not outlive the group.
class DeadlockWatch {
 public:
  // A send or receive whose other end has not been made.
  struct Message {
    int peer;
    std::string text;
  };

  explicit DeadlockWatch(const Communicator& waiting_on);
  explicit DeadlockWatch(Group& waiting_on) : group_(waiting_on) {}
  DeadlockWatch(const DeadlockWatch&) = delete;
  DeadlockWatch& operator=(const DeadlockWatch&) = delete;

  // Never blocks, runs no hook and fails no group.
  [[nodiscard]] bool is_deadlocked();

  // All that a wait owes the user, so hold no lock that a signal handler could need. It calls the
  // group's check_interrupt, unless an UninterruptibleSection forbids that. On a deadlock it calls
  // on_deadlock and check_interrupt regardless. What they throw fails the group and passes through.
  // If the deadlock stands for 3 s, it fails both groups with ErrorKind::mismatch and returns: the
  // thread that is in the call gets the error.
  void check();
  // The same, for a wait for a message.
  void check(const Message& message);
  // The same, for a wait that will end by itself, and so is part of no deadlock.
  void check_interrupt();

 private:
  class State;
  struct EndWait {
    void operator()(State* state) const;
  };

  State& state();

  Group& group_;
  std::unique_ptr<State, EndWait> state_;  // From first use.
};

}  // namespace shoal
