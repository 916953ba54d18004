/* Rounds and their two posts (Rounds::exchange_signatures, src/collectives/rounds.cpp), and the
 * pair slots and broadcast slots that they guard (shm::Staging, src/transport/shm/staging.h), in the pattern of
 * NodeCollectives::move. Ranks make any sequence of three kinds of call.
 *
 * Checked: no data race, every rank reads what was meant for it in this call, and no deadlock.
 * SIZE is the number of ranks.
 */

mtype:fault = {
  one_post, relaxed_post, relaxed_wait, one_broadcast_slot, pair_slots_go_back_to_their_owners,
  direct_call_has_one_round
};

#define THREADS SIZE
#define CALLS 3

/* What several ranks read has a location for each of them. */
#define POST(rank) (2 * rank + SLOT)
#define SLOT (round % (2 - MUTANT(one_post)))
#define ATOMICS (2 * THREADS)
#define PAIR(from, to) (from * (THREADS - 1) + to - (to > from))
#define PAIRS (THREADS * (THREADS - 1))
#define WORDS(from, to) (ATOMICS + SLOT * PAIRS + PAIR(from, to))
#define BROADCAST_SLOT(from, to, second) (ATOMICS + (2 + second) * PAIRS + PAIR(from, to))
#define HEAP(from, to) (ATOMICS + 4 * PAIRS + PAIR(from, to))
#define PAIR_SLOT(peer) (ATOMICS + 5 * PAIRS + (swapped * PAIR(peer, me) + !swapped * PAIR(me, peer)))
#define PLAINS (6 * PAIRS)
#define DEPTH (2 * CALLS + 1)
#include "memory.inc"

#define DATA(from) (call * THREADS + from + 1)
#define EACH_PEER(action) for (peer : 0 .. THREADS - 1) { if :: peer != me -> action :: else fi }

mtype = { pair_slots, broadcast_slot, direct };
mtype kind[CALLS];

/* Rounds::post_and_wait */
inline post_and_wait() {
  store(POST(me), !MUTANT(relaxed_post), round);
  EACH_PEER(await(POST(peer), !MUTANT(relaxed_wait), round))
}

active [THREADS] proctype rank() {
  byte call, round, peer;
  bit swapped, second_broadcast_slot;
  choose_mutant();
  do
  :: call == CALLS -> break
  :: else ->
    atomic { /* The first rank to come chooses for all. */
      if
      :: kind[call] == 0 -> kind[call] = pair_slots
      :: kind[call] == 0 -> kind[call] = broadcast_slot
      :: kind[call] == 0 -> kind[call] = direct
      :: else
      fi;
      round++;
      if
      :: kind[call] == pair_slots -> EACH_PEER(write(PAIR_SLOT(peer), DATA(me)))
      :: kind[call] == broadcast_slot -> EACH_PEER(write(BROADCAST_SLOT(me, peer, second_broadcast_slot), DATA(me)))
      :: kind[call] == direct ->
        EACH_PEER(write(HEAP(me, peer), DATA(me)); write(PAIR_SLOT(peer), DATA(me)))
      fi;
      EACH_PEER(write(WORDS(me, peer), DATA(me)))
    }
    post_and_wait();
    atomic {
      EACH_PEER(expect(WORDS(peer, me), DATA(peer)));
      if
      :: kind[call] == broadcast_slot ->
        EACH_PEER(expect(BROADCAST_SLOT(peer, me, second_broadcast_slot), DATA(peer)));
        second_broadcast_slot = (MUTANT(one_broadcast_slot) -> 0 : !second_broadcast_slot)
      :: else ->
        swapped = !swapped;
        EACH_PEER(expect(PAIR_SLOT(peer), DATA(peer)));
        swapped = (MUTANT(pair_slots_go_back_to_their_owners) -> 0 : swapped)
      fi
    }
    if
    :: kind[call] == direct ->
      atomic { EACH_PEER(expect(HEAP(peer, me), DATA(peer))) }
      if /* NodeCollectives::end_direct */
      :: MUTANT(direct_call_has_one_round)
      :: else -> round++; post_and_wait()
      fi
    :: else
    fi;
    call++
  od
}
