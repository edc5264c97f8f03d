//! A call through the Rust client, in the same types as a call in this process.

use anyhow::{Context, Result, bail};
use pteron_client::{self as client, ValueKind};
use pteron_graph::{Axis, TensorMeta, ValueMeta};
use pteron_pool::{Description, Method, Port};
use pteron_runtime::StepTime;
use pteron_tensor::{DType, EValue, Tensor};

use super::{Args, Outputs, inputs};

const TOO_NEW: &str = "the server uses a kind of value that this pteron doesn't know";

pub(super) async fn call(url: &str, args: &Args) -> Result<(Outputs, Vec<StepTime>)> {
    let client = args.security.client(url)?;
    let mut module = client.connect().await?.module(&args.model);
    if let Some(version) = args.model_version {
        module = module.with_version(version);
    }
    if let Some(device) = &args.device {
        module = module.with_device(device);
    }
    if args.profile {
        module = module.with_profile();
    }

    let model = module.describe().await?;
    let methods = model.methods.into_iter().map(method);
    let mut description = Description {
        text: None,
        text_problem: None,
        methods: methods.collect::<Result<_>>()?,
        stateful: model.stateful,
        fingerprint: 0,
    };
    let found = description.find(args.method.as_deref());
    let method = description.methods.swap_remove(found.context(model.name)?);

    let inputs = inputs::read(&method.inputs, &args.inputs)?;
    let inputs: Vec<_> = inputs.into_iter().map(send).collect::<Result<_>>()?;
    let module = module.with_version(model.version).with_fresh_state();
    let reply = module.execute(&method.name, inputs).await?;

    let outputs = method.outputs.into_iter().zip(reply.outputs);
    let outputs = outputs.map(|(port, value)| Ok((port, receive(value)?)));
    let steps = reply.profile.into_iter().map(|step| StepTime {
        kernels: Vec::new(),
        operator: step.operator,
        origin: step.origin,
        shape: step.shape,
        time: step.time,
    });
    Ok((outputs.collect::<Result<_>>()?, steps.collect()))
}

fn method(meta: client::MethodMeta) -> Result<Method> {
    Ok(Method {
        name: meta.name,
        inputs: meta.inputs.into_iter().map(port).collect::<Result<_>>()?,
        outputs: meta.outputs.into_iter().map(port).collect::<Result<_>>()?,
        delegates: meta.delegates,
    })
}

fn port(value: client::ValueMeta) -> Result<Port> {
    let axis = |axis: client::Axis| match axis.dynamic {
        true => Axis::UpTo(axis.size),
        false => Axis::Fixed(axis.size),
    };
    let meta = match value.kind {
        ValueKind::Tensor(tensor) => ValueMeta::Tensor(TensorMeta {
            dtype: dtype(tensor.dtype)?,
            axes: tensor.axes.into_iter().map(axis).collect(),
            dim_order: tensor.dim_order,
        }),
        ValueKind::Fixed(value) => ValueMeta::Fixed(receive(value)?),
        ValueKind::Scalar(scalar) => ValueMeta::Scalar(dtype(scalar)?),
        _ => bail!(TOO_NEW),
    };
    Ok(Port {
        name: value.name,
        alias: value.alias,
        meta,
        labels: value.labels.into(),
    })
}

fn dtype(dtype: client::DType) -> Result<DType> {
    let found = DType::ALL
        .into_iter()
        .find(|ours| ours.name() == dtype.name());
    found.context(TOO_NEW)
}

fn send(value: EValue) -> Result<client::EValue> {
    Ok(match value {
        EValue::None => client::EValue::None,
        EValue::Bool(x) => x.into(),
        EValue::Int(x) => x.into(),
        EValue::Double(x) => x.into(),
        EValue::String(x) => x.into(),
        EValue::Tensor(x) => {
            let dtype = x.dtype().name().parse()?;
            client::Tensor::from_bytes(dtype, x.shape(), x.bytes().clone())?.into()
        }
    })
}

fn receive(value: client::EValue) -> Result<EValue> {
    Ok(match value {
        client::EValue::None => EValue::None,
        client::EValue::Bool(x) => EValue::Bool(x),
        client::EValue::Int(x) => EValue::Int(x),
        client::EValue::Double(x) => EValue::Double(x),
        client::EValue::String(x) => EValue::String(x),
        client::EValue::Tensor(x) => {
            Tensor::from_bytes(dtype(x.dtype())?, x.shape().into(), x.bytes().clone())?.into()
        }
        _ => bail!(TOO_NEW),
    })
}
