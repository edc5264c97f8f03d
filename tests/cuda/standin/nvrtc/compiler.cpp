#include "nvrtc/compiler.h"

#include <regex.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <vector>

#include "controls.h"
#include "nvrtc/image.h"
#include "nvrtc/ptx.h"

asm(R"(
    .pushsection .rodata
prelude:
    .incbin "kernel/builtins.h"
    .incbin "kernel/prelude.h"
    .asciz "\n#line 1 \"kernel.cu\"\n"
    .popsection
)");
extern "C" __attribute__((visibility("hidden"))) const char prelude[];

namespace standin {
namespace {

// Nothing is linked: the loader finds the C library and the builtins in the process.
const char* const compiler =
    "g++ -std=c++17 -x c++ -pipe -w -shared -fPIC -nostdinc -nostdlib -fuse-ld=gold -s "
    "-fvisibility=hidden -fno-gnu-unique -fno-exceptions -fno-rtti -fno-threadsafe-statics "
    "-fno-asynchronous-unwind-tables -fno-stack-protector -fcf-protection=none "
    "-fno-strict-aliasing -fno-math-errno -malign-data=abi "
    "-fsanitize=alignment,bounds";

constexpr std::size_t max_shared_bytes = 48 << 10;

struct Match {
    std::size_t start, length;
    std::vector<std::string> groups;
};

class Pattern {
  public:
    explicit Pattern(const char* pattern) { regcomp(&regex_, pattern, REG_EXTENDED); }

    // Tries it where `keyword` next appears, which is much quicker than searching with it.
    std::optional<Match> find(const std::string& text, const char* keyword, std::size_t at) const {
        for (; (at = text.find(keyword, at)) != std::string::npos; ++at) {
            regmatch_t spans[6];
            if (regexec(&regex_, text.c_str() + at, std::size(spans), spans, 0)) continue;
            Match match{at, std::size_t(spans[0].rm_eo), {}};
            for (const regmatch_t span : spans) {
                const int length = span.rm_eo - span.rm_so;
                match.groups.push_back(length ? text.substr(at + span.rm_so, length) : "");
            }
            return match;
        }
        return std::nullopt;
    }

  private:
    regex_t regex_;
};

// Makes the kernel take its parameters by reference, exports it, and returns its name.
std::string export_kernel(std::string& source) {
    static const Pattern signature(
        R"(^extern "C" __global__ void\s+(__launch_bounds__\(([^),]+)[^)]*\)\s+)?)"
        R"((\w+)\(const (__grid_constant__ )?Params (\w+)\))");
    const auto match = signature.find(source, "extern \"C\"", 0);
    if (!match) return "";

    const std::string &bound = match->groups[2], &name = match->groups[3];
    const std::string lines(std::count(match->groups[0].begin(), match->groups[0].end(), '\n'),
                            '\n');
    source.replace(match->start, match->length,
                   "static void standin_run(const Params& " + match->groups[5] + ")" + lines);
    source +=
        "\nstatic_assert(sizeof(Params) <= 4096, \"the parameters exceed 4 KB\");"
        "extern \"C\" __attribute__((visibility(\"default\"))) const standin::Kernel "
        "standin_kernel = {\"" +
        name + "\", (void (*)(const void*))standin_run, sizeof(Params), " +
        (bound.empty() ? "1024" : bound) + "};\n";
    return name;
}

std::string read_file(const std::string& path) {
    std::ostringstream bytes;
    bytes << std::ifstream(path, std::ios::binary).rdbuf();
    return bytes.str();
}

std::string unique_suffix() {
    static std::atomic<unsigned long> serial;
    return "standin-" + std::to_string(getpid()) + "-" + std::to_string(serial++);
}

void run_compiler(const std::string& command, const std::string& unit, Compiled& result) {
    const std::string stem = temporary_path(), input = stem + ".cpp", output = stem + ".so";
    std::ofstream(input) << unit;
    const std::string line = "exec " + command + " '" + input + "' -o '" + output + "' 2>&1";
    if (FILE* messages = popen(line.c_str(), "re")) {
        for (int c = 0; (c = std::fgetc(messages)) != EOF;) result.log += char(c);
        if (pclose(messages) == 0) result.object = read_file(output);
    }
    std::remove(input.c_str());
    std::remove(output.c_str());
}

}  // namespace

std::string temporary_path() { return std::filesystem::temp_directory_path() / unique_suffix(); }

void write_whole(const std::string& path, const std::string& bytes) {
    std::filesystem::create_directories(std::filesystem::path(path).parent_path());
    const std::string partial = path + "." + unique_suffix();
    std::ofstream(partial, std::ios::binary) << bytes;
    std::filesystem::rename(partial, path);
}

std::size_t compiler_fingerprint() {
    static const std::size_t hash = std::hash<std::string>()(std::string(compiler) + prelude);
    return hash;
}

Compiled compile(const std::string& source) {
    std::string unit = source;
    rewrite_ptx(unit);
    Compiled result{export_kernel(unit), "", ""};
    if (result.name.empty()) {
        result.log = "no kernel is spelled `extern \"C\" __global__ void NAME(const Params p)`";
        return result;
    }
    unit.insert(0, prelude);

    const std::string command = compiler + (" -O" + setting("OPTIMIZE", "0"));
    const std::string cache = setting("CACHE");
    const std::string entry =
        cache + "/" + std::to_string(std::hash<std::string>()(command + unit));
    if (!cache.empty()) result.object = read_file(entry);
    if (!result.object.empty()) return result;

    run_compiler(command, unit, result);
    if (result.object.empty()) return result;
    if (shared_memory(result.object).size > max_shared_bytes) {
        return {result.name, "", result.name + " uses more than 48 KB of shared memory"};
    }
    if (!cache.empty()) write_whole(entry, result.object);
    return result;
}

}  // namespace standin
