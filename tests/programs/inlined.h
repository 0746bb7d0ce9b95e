#include "spin.h"

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#undef FRAME
#define FRAME __attribute__((noinline, used))
#endif

INLINE void innermost(void)
{
	SPIN_FOREVER; /* in innermost */
}
