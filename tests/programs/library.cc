/* Draws in much of the standard library, for its deep chains of inlined calls. */
#include <algorithm>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <random>
#include <sstream>
#include <unordered_map>
#include <vector>

namespace {
struct Word {
	std::string text;
	long count;
	bool operator<(const Word &other) const { return count > other.count; }
};
}

int main(int argc, char **argv)
{
	std::mt19937 random(argc);
	std::unordered_map<std::string, long> counts;
	std::map<size_t, std::shared_ptr<std::vector<Word>>> by_length;
	std::function<std::string(int)> spell = [&](int length) {
		std::ostringstream text;
		while (length--)
			text << char('a' + random() % 4);
		return text.str();
	};

	for (long turns = argc > 1 ? atol(argv[1]) : 1; turns; turns--) {
		for (int n = 0; n < 10000; n++)
			counts[spell(std::uniform_int_distribution<>(1, 7)(random))]++;
		by_length.clear();
		for (auto &[text, count] : counts) {
			auto &words = by_length[text.size()];
			words = words ? words : std::make_shared<std::vector<Word>>();
			words->push_back({text, count});
		}
		for (auto &[length, words] : by_length) {
			std::sort(words->begin(), words->end(), [](auto &a, auto &b) { return a.text < b.text; });
			std::stable_sort(words->begin(), words->end());
		}
	}
	std::cout << by_length[1]->front().text << '\n';
}
