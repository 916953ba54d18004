/* Sleeping in a round: Rounds::post_and_wait and Rounds::sleep_until, src/collectives/rounds.cpp.
 * Only a rank that finds the round complete without having slept epoch the event.
 *
 * Checked: nobody sleeps for ever.
 * SIZE is the number of ranks.
 */

mtype:fault = {
  only_spinners_notify, notifier_has_no_fence, epoch_is_relaxed, wake_leaves_the_futex_word,
  sleeper_has_no_fence, futex_does_not_compare
};

#define THREADS SIZE
#define ROUNDS (4 - THREADS)

#define EVENT 0
#define POST(rank) (2 + 2 * rank + round % 2)
#define ATOMICS (2 + 2 * THREADS)
#define PLAINS 0
#define DEPTH 15
#include "memory.inc"
#include "event_count.inc"

inline ready() {
  do
  :: atomic { arrived == THREADS -> is_ready = true; break }
  :: atomic { arrived == me -> arrived++ }
  :: atomic {
      else ->
      load(POST(arrived), ACQUIRE, posted);
      if
      :: posted >= round -> posted = 0; arrived++
      :: else -> posted = 0; is_ready = false; break
      fi
    }
  od;
  skip
}

active [THREADS] proctype rank() {
  byte round, arrived, posted, epoch;
  bool is_ready, slept;
  choose_mutant();
  for (round : 1 .. ROUNDS) {
    atomic { store(POST(me), RELEASE, round); arrived = 0; slept = false }
    ready(); /* Waiter::spin */
    do
    :: is_ready -> break
    :: else ->
      sleep_unless(EVENT);
      slept = slept || !is_ready || MUTANT(only_spinners_notify);
      ready()
    od;
    if
    :: !slept -> notify_all(EVENT)
    :: else
    fi
  }
}
