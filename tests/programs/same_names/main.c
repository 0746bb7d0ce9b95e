// Calls two static functions that have one name, and start on the same line of their files.
void first(void), second(void);

int main(void) {
    first();
    second();
}
