// As storms.c, for threads, execs and calls.
package main

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"sync"
)

// It grows the goroutine's stack, which moves it.
//
//go:noinline
func descend(depth int) (sum int) {
	if depth > 0 {
		return descend(depth-1) + 1
	}
	for turn := 0; turn < 50000; turn++ {
		sum ^= turn
	}
	return sum
}

//go:noinline
func work(number int) int { return descend(100) - 100 + 2*number }

func insist(holds bool) {
	if !holds {
		panic("harmed")
	}
}

func threads(count int) {
	var born, ended sync.WaitGroup
	born.Add(count)
	ended.Add(count)
	for n := 0; n < count; n++ {
		go func(n int) {
			runtime.LockOSThread()
			born.Done()
			born.Wait()
			insist(work(n) == 2*n)
			ended.Done()
		}(n)
	}
	ended.Wait()
}

func execs(count int) {
	for n := 0; n < count; n++ {
		child := exec.Command(os.Args[0], "child")
		child.Run()
		insist(child.ProcessState.ExitCode() == 42)
	}
}

func calls(count int) {
	for n := 0; n < count; n++ {
		insist(work(n) == 2*n)
	}
}

func main() {
	if os.Args[1] == "child" {
		os.Exit(work(21))
	}
	count, _ := strconv.Atoi(os.Args[2])
	fmt.Println("ready")
	os.Stdin.Read(make([]byte, 1))
	map[string]func(int){"threads": threads, "execs": execs, "calls": calls}[os.Args[1]](count)
	fmt.Println("done")
	io.Copy(io.Discard, os.Stdin)
}
