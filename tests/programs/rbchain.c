/* The native links in the chains of rbchain.rb. Without Ruby's headers, one build suits all versions. */
#include <stdlib.h>
#include <unistd.h>

typedef unsigned long VALUE;

VALUE rb_define_module(const char *name);
void rb_define_singleton_method(VALUE object, const char *name, VALUE (*function)(VALUE), int count);
VALUE rb_yield(VALUE value);
void *rb_thread_call_without_gvl(void *(*function)(void *), void *data, void *wake, void *wake_data);

volatile unsigned long sink;

VALUE native_spin(VALUE self)
{
	for (int n = 0; n < 300000; n++)
		sink += n;
	return self;
}

VALUE native_relay(VALUE self)
{
	rb_yield(self);
	sink++;
	return self;
}

VALUE native_allocate(VALUE self)
{
	sink += (unsigned long)malloc(4 << 20);
	return self;
}

void *native_block(void *unused)
{
	char byte;

	sink += read(0, &byte, 1);
	return unused;
}

static VALUE block(VALUE self)
{
	rb_thread_call_without_gvl(native_block, 0, (void *)-1, 0);
	return self;
}

void Init_rbchain(void)
{
	VALUE module = rb_define_module("Native");

	rb_define_singleton_method(module, "spin", native_spin, 0);
	rb_define_singleton_method(module, "relay", native_relay, 0);
	rb_define_singleton_method(module, "allocate", native_allocate, 0);
	rb_define_singleton_method(module, "block", block, 0);
}
