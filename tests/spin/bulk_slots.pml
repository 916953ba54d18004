/* The bulk slots that two ranks pass between them: RingPipe::write, release and collect_bulk_slots, in
 * src/transport/shm/ring_pipe.cpp. Each rank sends up to one record more than it has
 * bulk slots, and reads all that comes. The ring and the sleeping are in messages.pml.
 *
 * Checked: no data race, a bulk slot holds what was sent in it, a rank that wants to send always gets a
 * bulk slot in the end though its peer may never send again, and at rest each has its half.
 * SIZE is Segment::bulk_slots_each.
 */

mtype:fault = {
  relaxed_return, relaxed_collect, reader_keeps_every_bulk_slot, returned_bulk_slots_are_not_counted,
  returns_before_reading
};

#define THREADS 2
#define RECORDS (SIZE + 1)

#define PEER (1 - me)
#define WRITTEN(rank) (rank)
#define EMPTY_BULK_SLOTS(writer) (2 + writer)
#define ATOMICS 4
#define BULK_SLOT(number) (ATOMICS + number)
#define PLAINS (2 * SIZE)
#define DEPTH (2 * RECORDS + 2)
#include "memory.inc"

byte frame[THREADS * RECORDS]; /* The bulk slot that each record names. */
byte held[THREADS];
byte sent[THREADS];

inline keep(number) {
  bulk_slots[held[me]] = number;
  held[me]++
}

inline collect_bulk_slots() {
  load(EMPTY_BULK_SLOTS(me), RELAXED, mask);
  d_step {
    if
    :: mask != 0 -> /* exchange(0) */
      seen[me].at[EMPTY_BULK_SLOTS(me)] = latest[EMPTY_BULK_SLOTS(me)];
      take_known(EMPTY_BULK_SLOTS(me), !MUTANT(relaxed_collect), mask);
      fetch_add(EMPTY_BULK_SLOTS(me), RELAXED, 0 - mask)
    :: else
    fi;
    for (a : 0 .. PLAINS - 1) { if :: mask >> a & 1 -> keep(a) :: else fi }
    mask = 0
  }
}

inline hand_on() {
  if
  :: MUTANT(returned_bulk_slots_are_not_counted)
  :: else -> collect_bulk_slots()
  fi;
  if
  :: held[me] < SIZE || MUTANT(reader_keeps_every_bulk_slot) -> d_step { keep(bulk_slot) }
  :: else -> fetch_add(EMPTY_BULK_SLOTS(PEER), !MUTANT(relaxed_return), (1 << bulk_slot))
  fi
}

active [THREADS] proctype rank() {
  byte bulk_slots[PLAINS], wanted, taken, bulk_slot, mask;
  choose_mutant();
  atomic {
    for (bulk_slot : me * SIZE .. (me + 1) * SIZE - 1) { keep(bulk_slot) }
    select (wanted : 0 .. RECORDS)
  }
  do
  :: sent[me] < wanted && held[me] == 0 && NEWEST(EMPTY_BULK_SLOTS(me)).value != 0 -> collect_bulk_slots()
  :: atomic {
      sent[me] < wanted && held[me] > 0 ->
      held[me]--;
      frame[me * RECORDS + sent[me]] = bulk_slots[held[me]];
      bulk_slots[held[me]] = 0;
      write(BULK_SLOT(frame[me * RECORDS + sent[me]]), me * RECORDS + sent[me] + 1);
      sent[me]++;
      store(WRITTEN(me), RELEASE, sent[me])
    }
  :: await(WRITTEN(PEER), ACQUIRE, taken + 1);
    bulk_slot = frame[PEER * RECORDS + taken];
    if
    :: MUTANT(returns_before_reading) -> hand_on(); expect(BULK_SLOT(bulk_slot), PEER * RECORDS + taken + 1)
    :: else -> expect(BULK_SLOT(bulk_slot), PEER * RECORDS + taken + 1); hand_on()
    fi;
    d_step { taken++; bulk_slot = 0 }
  :: timeout -> /* Nothing else can happen. */
    d_step {
      assert(sent[me] == wanted);
      mask = held[me];
      for (a : 0 .. PLAINS - 1) { mask = mask + (NEWEST(EMPTY_BULK_SLOTS(me)).value >> a & 1) }
      assert(mask == SIZE)
    }
    break
  od
}
