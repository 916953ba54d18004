// Stores, for the launchers that Python starts.
// The bindings include no other header of this layer.

#pragma once

#include "rendezvous/store/socket.h"
#include "rendezvous/store/store_server.h"
#include "rendezvous/store/timed_store.h"
