// fibers CASE: spins in a fiber that was started in one of the usual ways.
#include "spin.h"
#include <boost/context/detail/fcontext.hpp>
#include <ucontext.h>

namespace context = boost::context::detail;

// Jumps to a function on a new stack, on which it has put the given return address.
ASM_FUNCTION(start_fiber, "mov %rdi, %rsp\n push %rdx\n jmp *%rsi");

extern "C" {
void start_fiber(char *top, void (*function)(), void (*returns_to)());

FRAME void leaf() { SPIN(30000); }
FRAME void body()
{
	for (;;) {
		SPIN(30000);
		leaf();
	}
}
FRAME void boost_body(context::transfer_t) { body(); }
FRAME void finish() { exit(1); }
}

int main(int argc, char **argv)
{
	const size_t size = 1 << 18;
	char *stack = (char *)malloc(size);
	ucontext_t fiber;

	exit_after_ms(200);
	CASE("zero") start_fiber(stack + size, body, nullptr);
	CASE("function") start_fiber(stack + size, body, finish);
	CASE("data") start_fiber(stack + size, body, (void (*)())stack);
	CASE("boost") context::jump_fcontext(context::make_fcontext(stack + size, size, boost_body), 0);
	CASE("makecontext") {
		getcontext(&fiber);
		fiber.uc_stack = {stack, 0, size};
		makecontext(&fiber, body, 0);
		setcontext(&fiber);
	}
}
