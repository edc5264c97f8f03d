// The inline PTX that kernels may use.
#pragma once

#include <string>

namespace standin {

// Turns each known `asm` statement into a call of its `standin::ptx_` function, and keeps the
// numbering of lines. Any other is left to meet the prelude's ban on `asm`.
void rewrite_ptx(std::string& source);

}  // namespace standin
