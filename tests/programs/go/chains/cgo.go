package main

// #cgo displaced CFLAGS: -DOWN_THREAD_LOCALS
// #include "native.h"
import "C"

func init() {
	cases["c"] = toC
	cases["callback"] = withCallbacks
	cases["c-thread"] = onThread
	cases["c-blocked"] = blockedInC
	cases["c-heap"] = allocating
	cases["crossing"] = crossing
}

func toC()           { C.c_outer(C.SPIN) }
func withCallbacks() { C.c_outer(C.CALL_BACK) }
func onThread()      { C.c_start_thread() }
func blockedInC()    { C.c_outer(C.READ) }
func allocating()    { C.c_outer(C.ALLOCATE) }

// Most of its time goes to changing stacks.
func crossing() {
	for {
		C.c_echo()
	}
}

//export goEcho
func goEcho() {}

var callbacks int

//export goCallback
func goCallback() {
	if callbacks++; callbacks == 1 {
		C.c_outer(C.CALL_BACK)
	}
	spin(-1)
}

//export goMain
func goMain() { main() }
