//! What each RPC and route needs of its caller. One that isn't listed here is never served.

/// What a caller must have before its request's body is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// A probe, or whatever else holds no data.
    Nothing,
    /// Nothing either, but it stays open, so it is counted apart from the other probes.
    Watch,
    /// Any valid credential. The answer holds only the caller's own models.
    Credential,
    /// The right to infer, for what may load a model but carries no tensors.
    Describe,
    Infer,
    /// A view of the whole server, so not for a caller with a list of models.
    Monitor,
    Admin,
}

impl Need {
    pub(crate) fn is_probe(self) -> bool {
        matches!(self, Self::Nothing | Self::Watch)
    }

    /// The largest request, unless `--max-message-size` is less.
    pub(crate) fn size_limit(self) -> usize {
        match self {
            Self::Nothing | Self::Watch => 1 << 10,
            Self::Infer => usize::MAX,
            Self::Credential | Self::Describe | Self::Monitor | Self::Admin => 1 << 20,
        }
    }
}

pub(crate) fn for_grpc(path: &str) -> Option<Need> {
    let (service, method) = path.strip_prefix('/')?.split_once('/')?;
    Some(match service {
        "inference.GRPCInferenceService" => match method {
            "ModelInfer" | "ModelStreamInfer" => Need::Infer,
            "ModelMetadata" | "ModelConfig" => Need::Describe,
            "ServerLive" | "ServerReady" => Need::Nothing,
            "ServerMetadata" | "ModelReady" | "ModelStatistics" | "RepositoryIndex" => {
                Need::Credential
            }
            "RepositoryModelLoad" | "RepositoryModelUnload" => Need::Admin,
            _ => return None,
        },
        "pteron.v1.ModelService" => match method {
            "Execute" | "RunSession" => Need::Infer,
            "DescribeModel" => Need::Describe,
            "DescribeRuntime" => Need::Credential,
            _ => return None,
        },
        "pteron.v1.TextService" => match method {
            "Generate" | "RunConversation" => Need::Infer,
            _ => return None,
        },
        "pteron.v1.AdminService" => match method {
            "ListModels" => Need::Credential,
            "GetStatus" => Need::Monitor,
            "LoadModel" | "UnloadModel" | "GetPlans" => Need::Admin,
            _ => return None,
        },
        "grpc.health.v1.Health" if method == "Check" => Need::Nothing,
        "grpc.health.v1.Health" if method == "Watch" => Need::Watch,
        "grpc.reflection.v1.ServerReflection" | "grpc.reflection.v1alpha.ServerReflection"
            if method == "ServerReflectionInfo" =>
        {
            Need::Credential
        }
        _ => return None,
    })
}

/// Like the router, this goes by the path as it was sent, before any percent-decoding.
pub(crate) fn for_http(path: &str) -> Option<Need> {
    let mut segments = [""; 6];
    let mut count = 0;
    for segment in path.strip_prefix('/')?.split('/') {
        *segments.get_mut(count)? = segment;
        count += 1;
    }

    Some(match segments[..count] {
        // The status page is the same for all, and gets its figures from /status.
        ["v2", "health", "live" | "ready"] | [""] => Need::Nothing,
        ["status" | "metrics"] => Need::Monitor,
        ["v1", "completions"] | ["v1", "chat", "completions"] => Need::Infer,
        ["v1", "models"] | ["v1", "models", _] => Need::Credential,
        ["v2"] | ["v2", "models", "stats"] | ["v2", "repository", "index"] => Need::Credential,
        ["v2", "repository", "models", _, "load" | "unload"] => Need::Admin,
        ["v2", "models", _, "versions", _, ref action @ ..]
        | ["v2", "models", _, ref action @ ..] => match action {
            ["infer"] => Need::Infer,
            [] | ["config"] => Need::Describe,
            ["ready" | "stats"] => Need::Credential,
            _ => return None,
        },
        _ => return None,
    })
}

pub(crate) fn for_monitor(path: &str) -> Option<Need> {
    let is_served = matches!(
        path,
        "/v2/health/live" | "/v2/health/ready" | "/metrics" | "/grpc.health.v1.Health/Check"
    );
    is_served.then_some(Need::Nothing)
}
