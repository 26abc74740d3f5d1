"use strict";
const MOST_SIDE_BY_SIDE = 9;
const panels = JSON.parse(document.getElementById("charts").textContent);
const options = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "autoScale2d"]],
};

function draw(plot, chart) {
  // The legend has a strip of its own below the axis, which grows with its entries.
  const entries = chart.data.filter((trace) => trace.name && trace.showlegend !== false).length;
  const strip = 20 * Math.min(Math.ceil(entries / Math.max(1, Math.floor(plot.clientWidth / 170))), 5);
  const height = (chart.layout.height ?? 290) + strip;
  plot.style.height = `${height}px`;
  plot.style.maxWidth = chart.layout.width ? `${chart.layout.width}px` : "";
  const layout = {
    font: { family: "system-ui, sans-serif", size: 12 },
    margin: { l: 50, r: 16, t: 12, b: 56 + strip },
    showlegend: entries > 0,
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom", maxheight: strip + 16, tracegroupgap: 0 },
    hoverlabel: { namelength: 60 },
    ...chart.layout,
    height,
    width: null,
  };
  return Plotly.newPlot(plot, chart.data, layout, options);
}

function addPlot(panel, title) {
  const figure = panel.appendChild(document.createElement("figure"));
  if (title) figure.appendChild(document.createElement("figcaption")).textContent = title;
  return figure.appendChild(document.createElement("div"));
}

function fill(panel) {
  const charts = panels[panel.dataset.charts];
  if (charts.length > (panel.classList.contains("single") ? 1 : MOST_SIDE_BY_SIDE)) {
    panel.classList.add("single");
    const choice = panel.appendChild(document.createElement("select"));
    choice.setAttribute("aria-label", "Chart");
    choice.append(...charts.map((chart) => new Option(chart.title)));
    const plot = addPlot(panel, "");
    choice.addEventListener("change", () => draw(plot, charts[choice.selectedIndex]));
    return [draw(plot, charts[0])];
  }
  // All are placed first, since each one narrows those before it.
  const plots = charts.map((chart) => addPlot(panel, chart.title));
  return plots.map((plot, at) => draw(plot, charts[at]));
}

Promise.all([...document.querySelectorAll("[data-charts]")].flatMap(fill)).then(() => {
  document.body.dataset.drawn = "";
});
