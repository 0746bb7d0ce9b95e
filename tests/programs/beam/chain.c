/* The NIFs of chain.erl. */
#include "../spin.h"
#include <erl_nif.h>

#define NIF(name, body) \
	FRAME ERL_NIF_TERM name(ErlNifEnv *env, int argc, const ERL_NIF_TERM argv[]) \
	{ \
		body; \
		enif_consume_timeslice(env, 100); \
		return enif_make_int(env, 1); \
	}

static void *volatile block;

FRAME void native_leaf(void) { SPIN(100000); }
NIF(native_spin, native_leaf())
NIF(native_nap, sleep(100))
NIF(native_allocate, native_leaf(); free(block); block = malloc(1 << 20))

static ErlNifFunc functions[] = {
	{"native_spin", 0, native_spin},
	{"native_dirty_spin", 0, native_spin, ERL_NIF_DIRTY_JOB_CPU_BOUND},
	{"native_nap", 0, native_nap},
	{"native_dirty_nap", 0, native_nap, ERL_NIF_DIRTY_JOB_IO_BOUND},
	{"native_allocate", 0, native_allocate},
};

ERL_NIF_INIT(chain, functions, NULL, NULL, NULL, NULL)
