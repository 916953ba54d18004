/* A message ring (shm::RingWriter and shm::RingReader, src/transport/shm/ring.h), used as RingPipe
 * and Mailbox::progress do, by two ranks that sleep as in MessageProgress::drive. Records have one or two
 * cache lines, and wrap round the ring's end.
 *
 * Checked: no data race, every line arrives once and in order, and nobody sleeps for ever.
 * SIZE is the number of records.
 */

mtype:fault = {
  room_for_one_line_more, relaxed_look_for_room, relaxed_look_for_records, relaxed_publish,
  relaxed_release, reader_does_not_alert, notifier_has_no_fence, epoch_is_relaxed,
  wake_leaves_the_futex_word, sleeper_has_no_fence, futex_does_not_compare
};

#define THREADS 2
#define CAPACITY 2
#define RECORDS SIZE

#define WRITER 0
#define EVENT(rank) (2 * rank)
#define WRITTEN 4
#define READ 5
#define ATOMICS 6
#define LINE (ATOMICS + position % CAPACITY)
#define PLAINS CAPACITY
#define DEPTH 11
#include "memory.inc"
#include "event_count.inc"

byte length[RECORDS]; /* In the code it is in the record's first line. */

#define HAS_ROOM (position + length[record] <= cursor + CAPACITY + MUTANT(room_for_one_line_more))

inline ready() {
  if
  :: me == WRITER -> /* RingWriter::has_room */
    if
    :: !HAS_ROOM -> load(READ, !MUTANT(relaxed_look_for_room), cursor)
    :: else
    fi;
    is_ready = HAS_ROOM
  :: else -> /* RingReader::is_empty */
    atomic {
      load(WRITTEN, !MUTANT(relaxed_look_for_records), cursor);
      is_ready = cursor != position;
      cursor = 0
    }
  fi
}

active [THREADS] proctype rank() {
  byte record, position, cursor, line, epoch;
  bool is_ready;
  choose_mutant();
  for (record : 0 .. RECORDS - 1) {
    if
    :: me == WRITER -> length[record] = 1
    :: me == WRITER -> length[record] = 2
    :: else
    fi;
    ready(); /* Waiter::spin */
    do
    :: is_ready -> break
    :: else -> sleep_unless(EVENT(me))
    od;
    atomic {
      for (line : 1 .. length[record]) {
        if
        :: me == WRITER -> write(LINE, position + 1)
        :: else -> expect(LINE, position + 1)
        fi;
        position++
      }
    }
    if
    :: me == WRITER -> store(WRITTEN, !MUTANT(relaxed_publish), position)
    :: else -> store(READ, !MUTANT(relaxed_release), position)
    fi;
    if
    :: me != WRITER && MUTANT(reader_does_not_alert)
    :: else -> notify_all(EVENT((1 - me))) /* RingPipe::alert_peer */
    fi
  }
}
