//! Runs the binary, and calls it through both APIs.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};

use pteron_client::{Client, EValue, Tensor};
use pteron_proto::inference::grpc_inference_service_client::GrpcInferenceServiceClient;
use pteron_proto::inference::infer_parameter::ParameterChoice;
use pteron_proto::inference::model_infer_request::InferInputTensor;
use pteron_proto::inference::{InferParameter, ModelInferRequest};
use tonic::Status;
use tonic::transport::Channel;

use crate::fixture::{Call, DTYPES, as_tensor, fixtures};

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_pteron");
pub(crate) const FREE_PORTS: [&str; 4] = ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"];

/// Standard output if the command succeeds, and standard error if it fails in good order.
pub(crate) fn pteron(args: &[&str]) -> Result<String, String> {
    let output = Command::new(BINARY).args(args).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    match output.status.code() {
        Some(0) => Ok(text(output.stdout)),
        Some(1) => Err(text(output.stderr)),
        _ => panic!("{output:?}"),
    }
}

#[track_caller]
pub(crate) fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in: {text}");
}

pub(crate) fn signal(child: &Child, name: &str) {
    let kill = format!("kill -s {name} {}", child.id());
    let status = Command::new("sh").args(["-c", &kill]).status();
    assert!(status.unwrap().success());
}

/// A ready `pteron serve`, which is killed on drop.
pub(crate) struct Server {
    pub(crate) child: Child,
    pub(crate) url: String,
    /// What it logged until it was ready.
    pub(crate) log: String,
    pub(crate) http: String,
}

impl Server {
    pub(crate) fn start(args: &[&str]) -> Self {
        Self::spawn(Command::new(BINARY).arg("serve").args(args))
    }

    pub(crate) fn of_fixtures() -> Self {
        Self::start(&[&fixtures(), "--load", "lazy", "--threads", "2"])
    }

    pub(crate) fn spawn(command: &mut Command) -> Self {
        Self::launch(command.args(FREE_PORTS))
    }

    /// `command` names its own addresses.
    pub(crate) fn launch(command: &mut Command) -> Self {
        let command = command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();

        let (mut stderr, mut log) = (BufReader::new(child.stderr.take().unwrap()), String::new());
        while !log.ends_with("INFO ready\n") && stderr.read_line(&mut log).unwrap() > 0 {}
        std::thread::spawn(move || std::io::copy(&mut stderr, &mut std::io::sink()));

        let field = |key| {
            log.split_whitespace()
                .find_map(|word| word.strip_prefix(key))
        };
        Self {
            child,
            url: format!("http://{}", field("grpc=").expect(&log)),
            http: field("http=").expect(&log).into(),
            log,
        }
    }

    pub(crate) fn signal(&self, name: &str) {
        signal(&self.child, name);
    }

    pub(crate) async fn client(&self) -> Client {
        Client::connect(&self.url).await.unwrap()
    }

    pub(crate) async fn v2(&self, request: ModelInferRequest) -> Result<Vec<Tensor>, Status> {
        let channel = Channel::from_shared(self.url.clone())
            .unwrap()
            .connect()
            .await
            .unwrap();
        let mut stub =
            GrpcInferenceServiceClient::new(channel).max_decoding_message_size(usize::MAX);
        let reply = stub.model_infer(request).await?.into_inner();

        let outputs = reply.outputs.into_iter().zip(reply.raw_output_contents);
        let tensors = outputs.map(|(output, data)| {
            let dtype = DTYPES.iter().find(|names| names.2 == output.datatype);
            let shape: Vec<_> = output.shape.iter().map(|&size| size as usize).collect();
            Tensor::from_bytes(dtype.unwrap().0, shape, data).unwrap()
        });
        Ok(tensors.collect())
    }

    /// Makes a recorded call through both APIs, and checks both answers.
    pub(crate) async fn replay(&self, model: &str, call: &Call) {
        let module = self.client().await.module(model).with_fresh_state();
        let reply = module
            .execute(&call.method, call.inputs.clone())
            .await
            .unwrap();
        let kinds = |values: &[EValue]| {
            values
                .iter()
                .map(std::mem::discriminant)
                .collect::<Vec<_>>()
        };
        assert_eq!(kinds(&reply.outputs), kinds(&call.outputs));
        call.check_values(&reply.outputs);

        let mut request = v2_request(model, &call.inputs);
        let parameter_choice = Some(ParameterChoice::StringParam(call.method.clone()));
        request
            .parameters
            .insert("method".into(), InferParameter { parameter_choice });
        call.check(&self.v2(request).await.unwrap());
    }

    /// The whole reply, from its status line on.
    pub(crate) fn get(&self, path: &str) -> String {
        let (mut stream, mut text) = (TcpStream::connect(&self.http).unwrap(), String::new());
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut text).unwrap();
        text
    }

    /// The sum of the series that begin with `prefix`.
    pub(crate) fn metric(&self, prefix: &str) -> f64 {
        let text = self.get("/metrics");
        assert_has(&text, prefix);

        let series = text.lines().filter(|line| line.starts_with(prefix));
        series
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .sum()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) fn v2_request(model: &str, inputs: &[EValue]) -> ModelInferRequest {
    let mut request = ModelInferRequest {
        model_name: model.into(),
        ..Default::default()
    };
    for (position, value) in inputs.iter().enumerate() {
        let Some(tensor) = as_tensor(value) else {
            continue;
        };
        let names = DTYPES.iter().find(|names| names.0 == tensor.dtype());
        request.inputs.push(InferInputTensor {
            name: format!("input_{position}"),
            datatype: names.unwrap().2.into(),
            shape: tensor.shape().iter().map(|&size| size as i64).collect(),
            ..Default::default()
        });
        request.raw_input_contents.push(tensor.bytes().clone());
    }
    request
}
