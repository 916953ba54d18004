/* A round whose ranks may be killed at any moment, or leave and exit: Rounds::sleep_until and
 * Rounds::find_trouble (src/collectives/rounds.cpp), and Node::has_died, report, failure and leave
 * (src/transport/shm/node.cpp). Every pass of the loop is a check_health.
 *
 * Checked: a rank that left in order is never called dead, a peer that posts and then goes does
 * not spoil the round, a failure's note is whole, and a check_health that comes after a loss ends the wait.
 * SIZE is the number of ranks.
 */

mtype:fault = {
  looks_at_the_flag_first, no_patrol, note_comes_last, relaxed_report, ignores_departures,
  no_second_look
};

#define THREADS SIZE
#define REPORTER 0
#define POST(rank) (1 + rank)
#define HAS_LEFT(rank) (1 + THREADS + rank)
/* The lock on its heap has gone. The kernel orders that after all that the process did. */
#define ENDED(rank) (1 + 2 * THREADS + rank)
/* Plain in the code. As a relaxed atomic, a race shows as a stale read. */
#define NOTE(rank) (1 + 3 * THREADS + rank)
#define ATOMICS (1 + 4 * THREADS)
#define PLAINS 0
#define DEPTH 2
#include "memory.inc"

#define IS_SET(l) (latest[l] != 0)
#define LAST (THREADS - 1)

bool is_killed; /* Only the last rank is. */

inline ready() {
  atomic {
    is_ready = true;
    for (peer : 0 .. LAST) {
      load(POST(peer), ACQUIRE, value);
      is_ready = is_ready && value
    }
    peer = 0; value = 0
  }
}

/* Node::has_died, for the one rank that may have. */
inline has_died() {
  if
  :: MUTANT(looks_at_the_flag_first) ->
    load(HAS_LEFT(LAST), ACQUIRE, value); load(ENDED(LAST), ACQUIRE, is_trouble)
  :: else ->
    load(ENDED(LAST), ACQUIRE, is_trouble); load(HAS_LEFT(LAST), ACQUIRE, value)
  fi;
  d_step {
    is_trouble = is_trouble && !value && !MUTANT(no_patrol);
    assert(!is_trouble || is_killed);
    value = 0
  }
}

inline report() {
  if
  :: MUTANT(note_comes_last)
  :: else -> store(NOTE(me), RELAXED, 1)
  fi;
  d_step { /* compare_exchange_strong */
    seen[me].at[REPORTER] = latest[REPORTER];
    if
    :: !IS_SET(REPORTER) -> append(REPORTER, !MUTANT(relaxed_report), me + 1)
    :: else
    fi;
    skip
  }
  if
  :: MUTANT(note_comes_last) -> store(NOTE(me), RELAXED, 1)
  :: else
  fi
}

inline wait() {
  do
  :: atomic { /* In time, every store is seen. */
      is_overdue = false;
      if
      :: for (peer : 0 .. ATOMICS - 1) { seen[me].at[peer] = latest[peer] }
        peer = 0;
        is_overdue = IS_SET(ENDED(LAST)) || IS_SET(HAS_LEFT(LAST)) || IS_SET(REPORTER)
      :: skip
      fi
    }
    ready();
    if
    :: is_ready -> break
    :: else
    fi;
    atomic { load(REPORTER, ACQUIRE, value); is_trouble = value != 0; value = 0 }
    if
    :: !is_trouble -> has_died()
    :: else
    fi;
    if
    :: !is_trouble && !MUTANT(ignores_departures) -> /* It has left, and has not arrived. */
      load(HAS_LEFT(LAST), ACQUIRE, is_trouble);
      atomic { load(POST(LAST), ACQUIRE, value); is_trouble = is_trouble && !value; value = 0 }
    :: else
    fi;
    if
    :: is_trouble && !MUTANT(no_second_look) -> ready()
    :: else
    fi;
    if
    :: is_trouble && !is_ready -> /* Node::raise */
      /* With three ranks, one that has posted and died may be reported while another is late. */
      assert(THREADS > 2 || !IS_SET(POST(LAST)));
      report();
      load(REPORTER, ACQUIRE, value);
      load(NOTE(value - 1), RELAXED, value);
      assert(value == 1);
      break
    :: else -> assert(is_ready || !is_overdue || IS_SET(POST(LAST)) && !is_killed)
    fi
  od
}

active [THREADS] proctype rank() {
  byte peer, value;
  bool is_ready, is_trouble, is_overdue;
  choose_mutant();
  if
  :: me < LAST -> store(POST(me), RELEASE, 1); wait()
  :: else ->
    if
    :: store(POST(me), RELEASE, 1)
    :: skip
    fi;
    if
    :: report() /* Such as an interrupt. */
    :: store(NOTE(me), RELAXED, 1); is_killed = true /* In the middle of that. */
    :: skip
    fi;
    if
    :: !is_killed -> store(HAS_LEFT(me), RELEASE, 1)
    :: is_killed = true
    fi;
    store(ENDED(me), RELEASE, 1)
  fi
}
