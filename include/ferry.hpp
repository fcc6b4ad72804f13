// Ferry for C++17: RAII over ferry.h, which documents the behaviour. SPDX-License-Identifier: Apache-2.0
//
// A call that fails at once throws ferry::Error. The outcome of a request is a status, and is thrown only by check().
// Under -fno-exceptions such a call gives an empty result instead, and take_error() says why.
#pragma once

#include "ferry/await.hpp"
#include "ferry/checkpoint.hpp"
#include "ferry/cluster.hpp"
#include "ferry/core.hpp"
#include "ferry/credentials.hpp"
#include "ferry/fs.hpp"
#include "ferry/kv.hpp"
#include "ferry/mq.hpp"
#include "ferry/paged.hpp"
#include "ferry/request.hpp"
#include "ferry/tokens.hpp"
