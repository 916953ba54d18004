/* shm::EventCount, of src/transport/shm/event_count.h, as the atomics `event` and `event + 1`.
 *
 * A sleep has no time limit here, so a lost wake-up is a deadlock. In the code it would cost 50 ms.
 */

#define EPOCH(event) (event)
#define SLEEPERS(event) (event + 1)

byte sleeps_on[THREADS]; /* The kernel's queue: 1 + an event, or 0. */

/* EventCount::notify_all and EventCount::wake */
inline notify_all(event) {
  if
  :: MUTANT(notifier_has_no_fence)
  :: else -> atomic { fence_seq_cst(); forget(SLEEPERS(event)) }
  fi;
  atomic { load(SLEEPERS(event), RELAXED, epoch); forget(SLEEPERS(event)) }
  if
  :: epoch != 0 ->
    fetch_add(EPOCH(event), !MUTANT(epoch_is_relaxed), !MUTANT(wake_leaves_the_futex_word));
    d_step {
      for (k : 0 .. THREADS - 1) { sleeps_on[k] = (sleeps_on[k] == 1 + event -> 0 : sleeps_on[k]) }
      epoch = 0
    }
  :: else
  fi
}

/* EventCount::sleep_unless. The model's inline ready() sets is_ready. */
inline sleep_unless(event) {
  atomic { fetch_add(SLEEPERS(event), RELAXED, 1); forget(SLEEPERS(event)) }
  if
  :: MUTANT(sleeper_has_no_fence)
  :: else -> fence_seq_cst()
  fi;
  load(EPOCH(event), ACQUIRE, epoch);
  ready();
  if
  :: !is_ready ->
    d_step { /* FUTEX_WAIT compares the newest value and queues the thread, as one step. */
      seen[me].at[EPOCH(event)] = latest[EPOCH(event)];
      sleeps_on[me] =
          (NEWEST(EPOCH(event)).value == epoch || MUTANT(futex_does_not_compare) -> 1 + event : 0)
    }
    sleeps_on[me] == 0
  :: else
  fi;
  atomic {
    epoch = 0;
    fetch_add(SLEEPERS(event), RELAXED, -1);
    forget(SLEEPERS(event));
    forget(EPOCH(event))
  }
}
