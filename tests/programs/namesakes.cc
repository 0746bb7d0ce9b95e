// Functions that share a name. Each is called a different number of times.
static volatile long total;

__attribute__((noipa)) void t_parse(int) { total = total + 1; }
__attribute__((noipa)) void t_parse(const char *) { total = total + 2; }
__attribute__((noipa)) void t_alone(int) { total = total + 3; }
extern "C" void first(void), second(void);

int main()
{
	t_parse(1);
	t_parse("a"), t_parse("b");
	for (int n = 0; n < 3; n++)
		first();
	for (int n = 0; n < 4; n++)
		second();
	for (int n = 0; n < 5; n++)
		t_alone(n);
}
