#include "nvrtc/ptx.h"

#include <cctype>
#include <map>

namespace standin {
namespace {

// A statement's strings, joined and without spaces, and the function that does its work.
const std::map<std::string, std::string> known = {
    {"cvt.f32.f16%0,%1;=fh", "widen_f16"},
    {"cvt.rn.f16.f32%0,%1;=hf", "round_to_f16"},
    {"cvt.rn.bf16.f32%0,%1;=hf", "round_to_bf16"},
    {"ldmatrix.sync.aligned.m8n8.x4.b16{%0,%1,%2,%3},[%4];=r=r=r=rlmemory", "ldmatrix<false>"},
    {"ldmatrix.sync.aligned.m8n8.x4.trans.b16{%0,%1,%2,%3},[%4];=r=r=r=rlmemory", "ldmatrix<true>"},
    {"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
     "{%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};+f+f+f+frrrrrr",
     "mma<false>"},
    {"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
     "{%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};+f+f+f+frrrrrr",
     "mma<true>"},
};

struct Statement {
    std::string form, operands;
    std::size_t end;
};

// `at` is just inside the statement's parenthesis.
Statement parse(const std::string& source, std::size_t at) {
    Statement statement{"", "", at};
    bool is_quoted = false;
    for (int depth = 1, count = 0; depth > 0 && statement.end < source.size();) {
        const char c = source[statement.end++];
        if (c == '"') {
            is_quoted = !is_quoted;
        } else if (is_quoted) {
            if (!std::isspace(c)) statement.form += c;
        } else {
            if (c == '(' && ++depth == 2 && count++) statement.operands += ',';
            if (depth > 1 || c == '\n') statement.operands += c;
            if (c == ')') --depth;
        }
    }
    return statement;
}

}  // namespace

void rewrite_ptx(std::string& source) {
    for (const std::string opening : {"asm(", "asm volatile("}) {
        for (std::size_t at = 0; (at = source.find(opening, at)) != std::string::npos; ++at) {
            const Statement statement = parse(source, at + opening.size());
            const auto function = known.find(statement.form);
            if (function == known.end()) continue;
            source.replace(at, statement.end - at,
                           "standin::ptx_" + function->second + "(" + statement.operands + ")");
        }
    }
}

}  // namespace standin
